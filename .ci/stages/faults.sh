#!/usr/bin/env bash
# Two engines that publish to files, with a short lease: hand-offs, and what can go wrong between the legs.
source "$(dirname "$0")/../stage.sh"
export REAL_ENGINE_STATE_URI=file://$scratch/state
for n in 0 1; do ENGINE_STATE_URI=$REAL_ENGINE_STATE_URI LEASE=12 start_engine $n; done
wait_for_engines
REAL_PREFILL_PROCESS_GROUP=$(cat "$lab_home/engine0.pid") run_tests tests/real/test_handoff.py tests/real/test_faults.py
