#!/usr/bin/env bash
# With jaxdialog's environment active: sbatch --nodes=2 --time=8:00:00 launch/slurm.sh --config=... --workdir=...
# JAX needs one task for each GPU, with all of the node's GPUs visible, so never add --gpus-per-task.
#SBATCH --job-name=jaxdialog
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

readonly max_restarts=50

refuse() {
  echo "Error: $1" >&2
  exit 1
}

[[ ${SLURM_JOB_ID:-} ]] || refuse "Submit this script with sbatch."
command -v jaxdialog >/dev/null || refuse "jaxdialog is not on PATH; activate its environment before sbatch."
tasks=${SLURM_NTASKS_PER_NODE:-1}
gpus=${SLURM_GPUS_ON_NODE:-$tasks}
[[ $tasks == "$gpus" ]] || refuse "Each node has $gpus GPUs but $tasks tasks; give --ntasks-per-node=$gpus."

export JAXDIALOG_CLUSTER=slurm JAXDIALOG_EXPECT=gpu:$((SLURM_JOB_NUM_NODES * tasks)) PYTHONUNBUFFERED=1

# The warning before the time limit goes to the tasks alone. A SIGTERM to this shell is scancel, which must end
# the job, or a preemption, which Slurm requeues itself.
ended_by_slurm=
trap 'ended_by_slurm=yes' TERM

# Killing the other tasks at the first exit could cut a save short, and make a mistake look like a signal.
status=0
srun --kill-on-bad-exit=0 --wait=300 jaxdialog train "$@" || status=$?

if ((status == 143)) && [[ ! $ended_by_slurm ]]; then
  ((${SLURM_RESTART_COUNT:-0} < max_restarts)) || refuse "Requeued $max_restarts times; submit it again to go on."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
