# Lists the stations with 50 mm or more.
set -eu
while IFS=, read -r station rain; do
  if [ "$rain" -ge 50 ]; then printf '%s: %s mm\n' "$station" "$rain"; fi
done <in/clean/clean.csv >out/alerts.txt
