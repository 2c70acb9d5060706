# Sums the readings. `worker` differs in every run, so the job file has replays ignore it.
set -eu
count=0 total=0
while IFS=, read -r _ rain; do
  count=$((count + 1)) total=$((total + rain))
done <in/clean/clean.csv
printf '{"stations": %d, "total_mm": %d, "worker": %d}\n' "$count" "$total" "$$" >out/score.json
