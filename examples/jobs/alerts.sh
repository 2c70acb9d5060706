# Lists the stations with at least as much rain as the argument says, or 50 mm.
set -eu
while IFS=, read -r station rain; do
  if [ "$rain" -ge "${1:-50}" ]; then printf '%s: %s mm\n' "$station" "$rain"; fi
done <in/clean/clean.csv >out/alerts.txt
echo "stations over the limit: $(wc -l <out/alerts.txt)"
