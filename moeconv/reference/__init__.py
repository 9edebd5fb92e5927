"""The slow, obvious float32 MoE that judges everything else."""
