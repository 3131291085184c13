from fleetspec.client import Answers, RefusedError, erasure
from fleetspec.contract import control
from tests.support.specs import document, load


def test_a_host_that_refuses_to_erase_its_copies_is_reported(monkeypatch):
    answers = iter(
        [
            Answers({"alpha": control.Erased(names=("sales/clerk",))}, {}),
            Answers({}, {"alpha": RefusedError("alpha", "invalid", "the request is malformed")}),
        ]
    )
    monkeypatch.setattr(erasure, "ask_schedulers", lambda hosts, ask: next(answers))
    erased = erasure.erase(load(document()), "sales/clerk", timeout=1)
    assert erased.names == ("sales/clerk",)
    assert erased.unreached == ("alpha: the request is malformed",)
