"""A pattern does what its writer plainly meant, or is refused. So is a directory's name."""

import json

from tests.cli.test_unfinished import LOCAL
from tests.support import one_line, wait_until, write

HEAD = 'name = "summit"\n[[inbox]]\ndir = "in"\nfrom = "summit"\n'


def watch(directory, keys):
    return f'[[watch]]\ndir = "{directory}"\nto = "summit"\nafter = "delete"\n{keys}\n'


def mistakes(site, text):
    (site.root / "summit/xfer.toml").write_text(text)
    return json.loads(site.nodes["summit"].run("check", "--json").stdout)["mistakes"]


def test_f39_a_deleting_watch_leaves_what_its_patterns_plainly_mean(site, tmp_path):
    out = tmp_path / "summit/out"
    excluded = ["./site.cfg", f"{out}/keys/*", "**/cache/**", "a//b", "d/**/*.o", "n[[:digit:]]"]
    keys = f'exclude = {json.dumps([*excluded, "old/*.x", "é*"])}\ngrowing = "logs/"\nsettle'
    site = site("none", summit=LOCAL.replace("settle", keys))
    left = ["site.cfg", "keys/k", "cache/c", "s/cache/c", "a/b", "d/x.o", "n1", "old/deep/y.x"]
    left.append("e\u0301t")
    taken = ["s/site.cfg", "s/keys/k", "s/a/b", "cached", "nn"]
    for name in [*left, *taken, "logs/today"]:
        write(out / name)
    site.start()
    wait_until((site.root / "summit/in/logs/today").exists)
    wait_until(lambda: not set(taken) & site.held("summit/out").keys())
    assert site.held("summit/out").keys() == {*left, "logs/today"}
    assert site.held("summit/in").keys() == {*taken, "logs/today"}
    assert "s/site.cfg" in site.do("trace", "**/s/**/[^a]ite.cfg")


def test_f39_a_pattern_that_cannot_match_is_refused_with_its_cause(site, tmp_path):
    site = site("none", summit=HEAD)
    causes = {
        "exclude = '../x'": "'..'",
        "exclude = 'cache\\x'": "backslash",
        "exclude = '~/elsewhere'": "full path outside",
        f"exclude = '{tmp_path}/elsewhere/x'": "full path outside",
        "exclude = '$HOME/x'": "variables",
        "exclude = '*.{tmp,bak}'": "braces",
        "exclude = '*.tmp, *.bak'": "several patterns",
        "exclude = 'a[bc'": "not closed",
        "exclude = '[9-0]'": "backwards",
        "exclude = './'": "the directory itself",
        "exclude = '^tmp.*'": "regular expression",
        "exclude = 'w11/x'": "Leave out 'w11/'",
        "exclude = '[^a]*'": "[!...]",
        "include = ['*', '!*.tmp']": "no sign",
        "include = 'raw/'": "'raw/*'",
        "include = 'there'": "'there/*'",
        "include = '**/*.fits'": "Write '*.fits' if",
        "notice = './PNM'": "Write '/PNM'",
    }
    (site.root / "summit/w15/there").mkdir(parents=True)
    found = mistakes(site, HEAD + "".join(watch(f"w{n}", k) for n, k in enumerate(causes)))
    assert len(found) == len(causes)
    assert [
        said for said, cause in zip(found, causes.values(), strict=True) if cause not in said
    ] == []
    stage = '[[inbox.stages]]\ncommand = ["true"]\nmatch = "*.{a,b}"\n'
    assert "braces" in mistakes(site, HEAD + stage)[0]


def test_f39_a_watch_that_would_get_no_file_is_refused(site):
    site = site("none", summit=HEAD)
    fits = "include = '*.fits'"
    for watches, cause in [
        (watch("o", "") + watch("o", fits), "takes them first"),
        (watch("o", "exclude = '*.tmp'") + watch("o", fits), "takes them first"),
        (watch("o", "include = '*.fit*'") + watch("o", "include = ['a/*.fits', 'b']"), "first"),
        (watch("o", fits + "\nexclude = '*'"), "its `exclude`"),
        (watch("o", "notice = 'PNM_*.txt'\nexclude = '*.txt'"), "its `exclude`"),
        (watch("o", "include = 'deep/*'") + watch("o/deep", ""), "deeper"),
    ]:
        assert cause in "".join(mistakes(site, HEAD + watches)), watches
    assert site.nodes["summit"].run("run").returncode == 2
    sound = [
        watch("a", fits) + watch("a", ""),
        watch("b", "exclude = '*.tmp'") + watch("b", ""),
        watch("c", "exclude = 'raw'") + watch("c", "include = 'raw/*'"),
        watch("d", "exclude = '*_b.fits'") + watch("d", fits),
        watch("e", "include = 'n[0-4]'") + watch("e", "include = 'n[0-9]'"),
        watch("f", "exclude = ['[!a]*', '/tmp/*', '~$*', '{x}', '[\\\\]', '*/*']"),
    ]
    assert mistakes(site, HEAD + "".join(sound)) == []


def test_f39_a_move_refuses_an_exclusion_that_would_exclude_nothing(net):
    file = write(net.root / "night/site.cfg")
    for pattern in ("./site.cfg", file, "night//site.cfg", "*.{cfg,ini}", "../night/site.cfg"):
        assert "cannot match" in one_line(net.try_send("--move", "night", "--exclude", pattern), 2)
    assert file.exists()


def test_f60_a_directory_that_was_meant_to_be_expanded_is_refused(site):
    site = site("none", summit=HEAD)
    names = ["ftp://host/x", "in/%Y/%m", "in/{date}", "$DATA/in", "host:/in", "me@host:in", "a/*"]
    for name in names:
        text = f'storage = "{name}"\n' + HEAD.replace('"in"', f'"{name}"') + watch(name, "")
        text += watch("o", "").replace('"delete"', f'{{ move = "{name}" }}')
        assert sum("cannot be used" in each for each in mistakes(site, text)) == 4, name
    assert site.nodes["summit"].run("run").returncode == 2
    result = site.nodes["summit"].run("recv", "ftp://host/x", cwd=site.root)
    assert "not a URL" in one_line(result, 2) and not (site.root / "ftp:").exists()
    (site.root / "summit/100%done {a}").mkdir()
    assert mistakes(site, HEAD.replace('"in"', '"100%done {a}/{from}/12:00"')) == []
