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


def test_check_warns_of_a_stage_whose_program_is_not_there(site):
    site = site("single-hop")
    (site.root / "archive/own.sh").touch(0o755)
    programs = ("true", "./own.sh", "./lost.sh", "no-such-program")
    stages = "".join(f'[[inbox.stages]]\ncommand = ["{program}"]\n' for program in programs)
    site.configure("archive", site.texts["archive"] + stages)
    result = site.nodes["archive"].run("check")
    assert result.returncode == 0
    assert [p for p in programs if f"cannot run {p}:" in result.stderr] == list(programs[2:])
