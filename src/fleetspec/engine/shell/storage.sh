# A small file in the storage directory. The first argument names the function to run.
set -e

# put DIRECTORY NAME BYTES: replace the file with standard input, if all of it arrives.
put() {
    upload >"$1/$2.new"
    [ "$(stat -c %s "$1/$2.new")" = "$3" ] || die "$2 was cut short; apply again"
    sync "$1/$2.new"
    mv -T "$1/$2.new" "$1/$2"
    sync "$1"
}

# remove DIRECTORY NAME
remove() {
    rm -f "$1/$2"
    sync "$1"
}

"$@"
