from detvis.cli import main

main(prog_name="detvis")
