# Installs the tar on standard input. Arguments: the artifacts directory and the name.
set -e -o pipefail
cd "$1"
name=$2
rm -rf .incoming .damaged
trap 'rm -rf "$1/.incoming" "$1/.damaged"' EXIT
mkdir .incoming
upload | tar -x -p --no-same-owner -C .incoming
(
    cd .incoming
    chmod 755 .
    sha256sum --check --quiet --strict "$CHECKSUMS" >&2 ||
        die "$name does not match its checksums; delete it from fleetspec's cache and apply again"
    { seal '%s %T@'; seal %s; } >"$SEAL"
    chmod 644 "$SEAL"
)
sync -f .incoming
[ ! -e "$name" ] || mv -T "$name" .damaged
mv -T .incoming "$name"
sync .
