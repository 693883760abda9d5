"""Models from stock modules alone. `detvis export` hands these files out, so none imports ours."""
