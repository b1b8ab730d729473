from hybridsched.cli import main

main()
