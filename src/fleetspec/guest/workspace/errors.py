"""The refusals that the server sends to the host."""

import errno

_CODES = {
    **dict.fromkeys((errno.ENOENT, errno.ESRCH), "not_found"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "denied"),
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY), "exists"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "full"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN), "limited"),
}


class Refusal(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def refusal_of(error: Exception, subject: str | None) -> Refusal:
    """`subject` is the path or the program that the request names."""
    if isinstance(error, Refusal):
        return error
    code, cause = "invalid", str(error) or type(error).__name__
    if isinstance(error, OSError) and error.errno:
        code, cause = _CODES.get(error.errno, code), error.strerror or cause
    elif isinstance(error, MemoryError | RuntimeError):  # The latter is for a lack of threads.
        code, cause = "limited", "the instance is out of memory"
    return Refusal(code, f"{subject}: {cause}" if subject else cause)
