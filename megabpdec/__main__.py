from megabpdec.cli import main

main()
