from octfl.cli import main

main()
