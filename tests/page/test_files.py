"""The page's files, as the server hands them out."""

import hashlib
import re
from importlib.resources import files

VENDOR = files("baton.api.page") / "vendor"


def test_the_files_are_served_and_forbid_all_that_is_foreign(router):
    with router.open("/") as response:
        policy, html = response.getheader("content-security-policy"), response.read().decode()
    assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy
    assert {router.call(f"/{link}")[0] for link in re.findall(r'(?:src|href)="(.*?)"', html)} == {200}
    assert {router.call(f"/page/{name}")[0] for name in ("__init__.py", "..%2Fapp.py", "vendor/../main.js")} == {404}


def test_the_libraries_are_unmodified_and_have_their_licences(router):
    rows = re.findall(r"^\| (\S+) .*/(\S+)` \| `(\w{64})`", (VENDOR / "README.md").read_text(), re.M)
    assert {name for _, name, _ in rows} == {file.name for file in VENDOR.iterdir()} - {"README.md", "licenses"}
    for package, name, digest in rows:
        with router.open(f"/page/vendor/{name}") as response:
            assert hashlib.sha256(response.read()).hexdigest() == digest
        assert (VENDOR / "licenses" / f"{package}.txt").is_file()
