#!/usr/bin/env bash
# Two small engines with no plugin: scraping, and KV events.
source "$(dirname "$0")/../stage.sh"
for n in 0 1; do
  events='{"enable_kv_cache_events":true,"endpoint":"ipc://'$scratch/events$n'","replay_endpoint":"ipc://'$scratch/replay$n'"}'
  ENGINE_STATE_URI= TINY=1 start_engine $n --kv-events-config "$events" --num-gpu-blocks-override 160
done
wait_for_engines
run_tests tests/real/test_sources.py
