# What `fleetspec diff` tells a reviewer. A fleet's own `review` section adds rules, or
# overrides the keys of one of these by its name.
review:
  refused:
    flag: refused
    level: fail
    message: Hosts cannot take this change, so apply will refuse it.
  destroyed:
    flag: destroyed
    message: State is lost for good. Apply will ask for --allow-destroy.
  host_removed:
    flag: host_removed
    message: Nothing stops or cleans a host that the spec no longer lists.
  egress_widened:
    flag: egress_widened
    message: The agent can reach more than before.
  egress_open:
    flag: egress_open
    level: fail
    message: Name the destinations that the agent needs.
  store_shared:
    flag: store_shared
    message: Every user of the agent can read and change this data.
  client_widened:
    flag: client_widened
    message: A token can do more than before.
  risk_lowered:
    flag: risk_lowered
    message: Some actions get fewer precautions.
  consistency_weakened:
    flag: consistency_weakened
    message: A restore may bring back layers from different moments.
  retention_shortened:
    flag: retention_shortened
    message: There will be less to go back to.
  protection_removed:
    flag: protection_removed
    message: A later apply can destroy this agent.
  review_weakened:
    flag: review_weakened
    message: This change relaxes the rules that check it.
  deploy_changed:
    flag: deploy_changed
    message: This code runs on the operator's machine, and as root on hosts.
