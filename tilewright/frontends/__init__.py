"""Importers, one folder for each model format. Each produces a graph and nothing else."""
