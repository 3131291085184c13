# Runs one step of an apply. Arguments: the lock's token, then the command.
# A step can outlive its operator, so steps queue on a lock of their own, and one that
# starts after its apply has lost the host is refused.
exec 8>>"$STEP_LOCK"
flock --wait 600 8 || die "a step of an earlier apply is still running; wait for it, then apply again"
{ apply_lock_is_held && read -r token <"$APPLY_LOCK" && [ "$token" = "$1" ]; } ||
    die "this apply has lost its lock on the host; apply again"
shift
umask 022
# The tees keep a lost connection from killing dpkg with SIGPIPE.
"$@" 8>&- > >(tee -p /dev/null) 2> >(tee -p /dev/null >&2)
