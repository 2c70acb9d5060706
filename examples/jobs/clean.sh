# Keeps the stations whose reading is a whole number, which also drops the header.
set -eu
cr=$(printf '\r')
while IFS=, read -r station rain || [ -n "$station" ]; do
  rain=${rain%"$cr"}
  case $rain in
    '' | *[!0-9]*) echo "skipping $station" >&2 ;;
    *) printf '%s,%s\n' "$station" "$rain" ;;
  esac
done <in/stations >out/clean.csv
