def test_check_names_every_mistake_and_run_does_not_start(site):
    site = site("two-sinks")
    summit = site.nodes["summit"]
    assert summit.run("check").returncode == 0
    site.edit("summit", "settle", "setle")
    site.edit("summit", "address", "adress")
    for command in ("check", "run"):
        result = summit.run(command)
        assert result.returncode == 2 and not result.stdout
        assert "adress: unknown key. Did you mean `address`?" in result.stderr
        assert "setle: unknown key. Did you mean `settle`?" in result.stderr
