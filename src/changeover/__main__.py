from changeover.cli.main import main

main()
