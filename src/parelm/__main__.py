from parelm.cli.main import main

main()
