from hecopipe.cli.main import main

main()
