#!/usr/bin/env bash
# Reports an unchanged Megatron-LM script on several nodes. In a Megatron-LM checkout:
#   sbatch megatron_slurm.sbatch --num-layers 32 --hidden-size 4096 ...
#SBATCH --job-name=pretrain
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

# With no address, rank 0 hosts an aggregator for this job. For alerts, name the cluster's:
# export MFU_AGENT_ADDRESS=aggregator-host:9470
export MFU_AGENT_RUN=$SLURM_JOB_NAME  # A requeued or resubmitted job continues the same run.
export MFU_AGENT_STRAGGLER=1          # Times one module, to name a slow rank.
export CUDA_DEVICE_MAX_CONNECTIONS=1

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m mfu_agent run pretrain_gpt.py "$@"
