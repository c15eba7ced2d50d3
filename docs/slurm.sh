#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=1 --cpus-per-task=8 --mem=32G --time=4:00:00
#SBATCH --signal=USR1@120 --requeue --open-mode=append

# Two workers under SLURM. This file has not run on a real cluster.
#
# train.py uses MultiWorkerMirroredStrategy(tf.distribute.cluster_resolver.SlurmClusterResolver()), whose resolver needs
# the GPUs that are asked for above. 90% is a share of --mem.
#
# Two minutes before the time limit SLURM sends SIGUSR1, and the run saves and exits with 138. --requeue only allows a
# job to be queued again, so the script asks for that itself.
srun safetrain run --memory-limit 90% --restarts 9 train.py
code=$?
if [ $code -eq 138 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $code
