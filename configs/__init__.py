"""Hydra configs; this file lets Hydra find them inside an installed wheel."""
