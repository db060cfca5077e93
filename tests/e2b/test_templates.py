"""Tests of templates, which are built with the daemon's image builds."""

import io
import shutil
import subprocess
import tarfile

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, TemplateException

from endpoint import KEYS
from harness import eventually


def test_a_template_has_the_result_of_each_kind_of_step(endpoint, base_image, tmp_path):
    (tmp_path / "app/sub").mkdir(parents=True)
    for name in "app/main.sh", "app/sub/data.txt", "odd [1].txt":
        (tmp_path / name).write_text(name)
    (tmp_path / "app/link").symlink_to("main.sh")
    template = (
        Template(file_context_path=tmp_path)
        .from_image(base_image)
        .copy("app/*", "app")
        .copy("app/main.sh", "/opt/tools/renamed", user="root", mode=0o755)
        .copy(".", "/srv/all")
        .set_envs({"PATH": "/opt/tools:$PATH", "QUOTED": "a \"b\" 'c' \\ <<EOF"})
        .run_cmd("echo building as $(whoami) in $PWD\necho 'two lines' >made")
        .run_cmd("touch /by-root", user="root")
        .set_user("other")
        .set_workdir("/srv/a b")
        .set_start_cmd("sleep 0.2; echo $GREETING >started; sleep 600", "test -e started")
    )
    log = []
    Template.build(template, "steps", memory_mb=128, on_build_logs=lambda entry: log.append(entry.message))
    assert "building as user in /home/user" in log

    sandbox = Sandbox.create("steps", envs={"GREETING": "hello"})
    script = """
        cat started /home/user/made; whoami; pwd; echo "$QUOTED"; which renamed; readlink /home/user/app/link
        stat -c '%U %a' /opt/tools/renamed /by-root; stat -c %U /home/user/app/sub/data.txt; ls /srv/all
    """
    assert sandbox.commands.run(script).stdout.splitlines() == [
        *["hello", "two lines", "other", "/srv/a b", "a \"b\" 'c' \\ <<EOF", "/opt/tools/renamed", "main.sh"],
        *["root 755", "root 644", "user", "app", "odd [1].txt"],
    ]
    assert sandbox.get_info().memory_mb == 128

    sandbox.files.remove("/srv/a b/started")
    [fork] = sandbox.fork()
    assert fork.files.read("/srv/a b/started") == "hello\n"

    Template.build(Template().from_template("steps").run_cmd("whoami >derived"), "derived")
    assert Sandbox.create("derived").commands.run("cat derived; ls started").stdout == "other\nstarted\n"


def test_tags_move_only_when_a_build_succeeds(start_endpoint, base_image):
    endpoint = start_endpoint()

    def with_version(text):
        return Template().from_image(base_image).run_cmd(f"echo -n {text} >version")

    def version(name):
        with Sandbox.create(name) as sandbox:
            return sandbox.files.read("version")

    first = Template.build(with_version("one"), "Tagged:v1", tags=["default"])
    in_use = Sandbox.create("tagged")
    second = Template.build_in_background(with_version("two"), "tagged")
    eventually(lambda: Template.get_build_status(second).status == "ready")
    with pytest.raises(BuildException, match=r"(?s)step 2 \(RUN echo .*\): exited .*the step's words"):
        Template.build(with_version("three").run_cmd('echo "the step\'s" words; false'), "tagged")
    with pytest.raises(BuildException, match="(?s)start command failed.*no such server\ufffd"):
        Template.build(
            with_version("four").set_start_cmd(r"printf 'no such server\e'; false", "false"), "tagged"
        )

    endpoint.restart()
    assert Template.get_build_status(second).status == "ready"
    assert Template.assign_tags("tagged:v1", "stable").build_id == first.build_id
    assert [version(name) for name in ("tagged", "tagged:stable")] == ["two", "one"]
    # The sandbox has kept the image that the tag had before, and the tag can go back to it.
    for build, text in (first, "one"), (second, "two"):
        Template.assign_tags(f"tagged:{second.build_id}", "newer")
        Template.assign_tags(f"tagged:{build.build_id}", "default")
        assert version("tagged") == text
    Template.remove_tags("tagged", "newer")
    Template.remove_tags("tagged", "v1")
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("tagged")}
    assert tags == {"default": second.build_id, "stable": first.build_id}
    assert Template.get_info("tagged").default_build.build_id == second.build_id
    assert "tagged" in [template.template_id for template in Template.list().next_items()]

    with pytest.raises(TemplateException, match="still uses"):
        Template.delete("tagged")
    in_use.kill()
    assert Template.delete("tagged") and not Template.exists("tagged")
    assert "/tagged/" not in endpoint.daemon.cli("images").stdout


def test_a_key_cannot_see_or_build_on_the_templates_of_another(endpoint, base_image):
    built = Template.build(Template().from_image(base_image), "private")
    bob = {"api_key": KEYS["bob"]}
    # This image belongs to the tenant of both keys, but neither has made it.
    cli = shutil.copy(endpoint.daemon.process.args[0], endpoint.folder / "cli")
    as_endpoint = {"user": "nobody", "group": "nogroup", "env": endpoint.daemon.env}
    subprocess.run(
        [cli, "image", "commit", Sandbox.create("private").sandbox_id, "saved"], check=True, **as_endpoint
    )
    assert Template.exists("private") and not Template.exists("private", **bob)
    assert Template.list(**bob).next_items() == [] and not Template.delete("private", **bob)
    with pytest.raises(SandboxException, match="not found"):
        Sandbox.create("private", **bob)
    with pytest.raises(BuildException, match="not found"):
        Template.get_build_status(built, **bob)
    for template, cause in [
        (Template().from_template("private"), "not found"),
        (Template().from_image(f"E2B.invalid/alice/private/{built.build_id}:default"), "holds templates"),
        (Template().from_image(base_image).set_workdir("/a\nCOPY --from=small / /"), "line break"),
        (Template().from_image(base_image).set_user("a --from=small"), "cannot be a user"),
        (Template().from_image("saved"), "cannot build on saved"),
        (Template().from_image("saved:latest"), "cannot build on saved:latest"),
        # The daemon's own error lists the images that the caller can use.
        (Template().from_image("example.com/not-granted"), "not-granted.*max.images` grants$"),
    ]:
        with pytest.raises(BuildException, match=cause) as failure:
            Template.build(template, "copy", **bob)
        assert built.build_id not in str(failure.value)


def test_a_denial_in_a_build_names_the_setting_of_the_profile(endpoint, base_image):
    template, log = Template().from_image(base_image).run_cmd("echo > /dev/tcp/denied.example.com/443"), []
    advice = '"denied.example.com" in the profile\'s `allow`'
    with pytest.raises(BuildException, match=advice):
        Template.build(template, "denied", on_build_logs=lambda entry: log.append(entry.message))
    assert any(advice in line for line in log)


def test_an_upload_needs_its_signature_and_cannot_leave_its_step(endpoint, base_image):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        writer.addfile(tarfile.TarInfo("../outside"))
    api, anonymous = endpoint.http(), endpoint.http(None)
    url = api.get("/templates/upload/files/abc").json()["url"]
    assert anonymous.put(url.replace("/abc/", "/abd/"), content=b"").status_code == 401
    assert anonymous.put(url, content=archive.getvalue()).status_code == 200
    assert not endpoint.http("bob").get("/templates/upload/files/abc").json()["present"]

    path = f"/templates/upload/builds/{api.post('/v3/templates', json={'name': 'upload'}).json()['buildID']}"
    step = {"type": "COPY", "args": [".", "/to"], "filesHash": "abc"}
    api.post(f"/v2{path}", json={"fromImage": base_image, "steps": [step]}).raise_for_status()
    reason = eventually(lambda: api.get(f"{path}/status").json().get("reason"))
    assert "outside the source" in reason["message"]


def test_the_image_e2b_becomes_the_default_template(start_daemon, start_endpoint, base_image, files):
    daemon = start_daemon("profiles.plain = {}")
    start_endpoint(daemon, key_file=None, arguments=["--profile=plain"])
    assert Sandbox.create().files.exists("/usr/lib")
    daemon.cli("image", "import", files.folder / "small.tar", "e2b")

    def has_the_new_image():
        with Sandbox.create() as sandbox:
            return not sandbox.files.exists("/usr/lib")

    eventually(has_the_new_image)
    with pytest.raises(BuildException, match="allow_build"):
        Template.build(Template().from_base_image(), "refused")
