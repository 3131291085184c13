# Prints `yes` if the artifact in the directory $1 is intact.
if cd "$1" && is_intact; then echo yes; fi 2>/dev/null
