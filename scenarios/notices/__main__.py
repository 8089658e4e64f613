from scenarios.notices.story import main

main()
