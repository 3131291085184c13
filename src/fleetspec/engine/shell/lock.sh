# Holds the host for as long as lines keep arriving. The kernel frees it when this process ends.
# Arguments: the token and who asks.
exec 9>>"$APPLY_LOCK"
if ! flock --wait 1 9; then
    echo "held $(sed -n 2p "$APPLY_LOCK")"
    exit
fi
printf '%s\n%s since %s\n' "$1" "$2" "$(date -u '+%F %T UTC')" >"$APPLY_LOCK"
echo locked
while read -r -t "$PATIENCE" _; do :; done
