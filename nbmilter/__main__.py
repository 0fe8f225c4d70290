from nbmilter.cli import main

main()
