from dtypesweep.cli.main import main

main()
