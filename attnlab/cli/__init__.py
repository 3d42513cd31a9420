"""The command line. Gin is read here and nowhere else."""
