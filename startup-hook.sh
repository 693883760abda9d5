# Determined sources this in each container before training. It installs what the image lacks of
# the dependencies in pyproject.toml, and of the extras that the experiment's config needs.
python3 "$(dirname "${BASH_SOURCE[0]}")/detvis/install_missing.py"
