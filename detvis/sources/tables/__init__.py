"""Parquet and Delta tables of images."""
