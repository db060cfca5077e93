//! Tests that instructions have Docker's meaning in a real build, and that errors name their lines. The unit
//! tests of the parser and the planner cover the details of the syntax.

use sandboxd_tests::internet::*;

use super::*;

#[tokio::test]
async fn a_step_sees_the_user_the_folder_the_shell_and_the_variables_of_its_stage() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    let dockerfile = r#"ARG BASE=shell
        from $BASE
        RUN echo $(id -u) $PWD $HOME $PATH ${BASE:-unset} $HTTP_PROXY
        ARG given=default other=default
        ENV other=env old="a  b"
        user app
        WORKDIR /srv
        WORKDIR "a b"
        SHELL ["/bin/sh", "-c", "echo custom; eval \"$0\""]
        RUN echo $(id -un) $PWD $HOME \
            # This comment is dropped.

            $given $other "$old" | tee made
        EXPOSE 80 53-54/udp
        VOLUME /data
        LABEL "a b"=$given
        CMD ["ignored"]
        ENTRYPOINT ["run"]"#;
    let arguments = [("given", "arg"), ("http_proxy", "proxy"), ("unused", "")];
    let build_args = arguments.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let built = Build::new(dockerfile)
        .on_backend_under_test()
        .with(|start| start.build_args = build_args)
        .run(&client)
        .await;
    let image = built.success();
    let path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    assert_eq!(
        built.output,
        format!("0 / /root {path} unset proxy\ncustom\napp /srv/a b /tmp arg env a  b\n")
    );
    assert_eq!(built.warnings, ["no ARG uses the build argument unused"]);
    let last = built.steps.last().unwrap();
    assert_eq!(
        (last.number, last.total, last.line, &last.instruction[..]),
        (14, 14, 18, "ENTRYPOINT [\"run\"]")
    );

    let defaults = image.defaults.unwrap();
    assert_eq!((&defaults.user[..], defaults.env.len(), &image.labels["a b"][..]), ("app", 3, "arg"));
    assert_eq!([image.entrypoint, image.cmd, image.volumes], [["run"], ["ignored"], ["/data"]]);
    assert_eq!(image.exposed_ports, ["53/udp", "54/udp", "80/tcp"]);
    assert_eq!(sh_in(&client, "built", "stat -c %u /srv . made /data").await, "1500\n1500\n1500\n0");
}

#[tokio::test]
async fn here_documents_work_in_a_file_with_crlf_and_leave_no_script_behind() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    let dockerfile = "\u{feff}FROM shell\nARG name=world\n\
        COPY --chmod=755 <<one <<'two' /out/\n\"$name\"\none\n$name\ntwo\n\
        RUN cat <<-A >/out/three && cat <<'B' >>/out/three\n\t$name\n\tA\n$name\nB\n\
        USER app\nRUN <<EOF\n#!/bin/awk -f\nBEGIN { print \"awk\" }\nEOF\n";
    let built = Build::new(dockerfile.replace('\n', "\r\n")).run(&client).await;
    built.success();
    assert_eq!(built.output, "awk\n");
    let found = sh_in(&client, "built", "cd /out; cat one two three; stat -c %a one; ls -A /dev/shm").await;
    assert_eq!(found, "\"world\"\n$name\nworld\n$name\n755");
}

#[tokio::test]
async fn stages_copy_from_each_other_and_those_that_the_target_does_not_need_are_skipped() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    let dockerfile = "FROM scratch AS files\nCOPY --chown=7:8 a /first/\n\
        FROM missing AS unneeded\nRUN false\n\
        FROM shell AS parent\nONBUILD COPY --from=0 /first/a /triggered\nCMD inherited\n\
        FROM parent AS wanted\nCOPY --from=FILES /first /named\nCOPY --from=shell /etc/group /group\nENTRYPOINT []\n\
        FROM unneeded";
    let built =
        Build::new(dockerfile).file("a", "a").with(|start| start.target = "wanted".into()).run(&client).await;
    assert!(built.success().cmd.is_empty());
    assert_eq!(Vec::from_iter(built.steps.iter().map(|step| step.line)), [1, 2, 5, 6, 7, 8, 8, 9, 10, 11]);
    let found = sh_in(&client, "built", "stat -c %u:%g /triggered /named/a /group; test ! -e /first").await;
    assert_eq!(found, "7:8\n7:8\n0:0");
}

#[tokio::test]
async fn a_cache_mount_is_empty_and_leaves_the_image_as_it_was() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    let dockerfile = "FROM shell\nCOPY kept /var/cache/\nUSER app\n\
        RUN --mount=type=cache,target=/var/cache,uid=1500 --mount=type=cache,target=/var/new/deep,mode=0777 \
            ls -A /var/cache; touch /var/cache/a /var/new/deep/b && cp /var/cache/a /tmp/result";
    let built = Build::new(dockerfile).file("kept", "").run(&client).await;
    built.success();
    assert_eq!(built.output, "");
    let script = "find /var/cache /var/new /tmp/result /.run-mount* 2>/dev/null | xargs stat -c '%n %u'";
    assert_eq!(sh_in(&client, "built", script).await, "/var/cache 0\n/var/cache/kept 0\n/tmp/result 1500");
}

#[tokio::test]
async fn a_step_with_a_bind_mount_is_cached_by_the_mounted_files_and_keeps_none_of_them() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    let dockerfile = "FROM shell\nWORKDIR /app\n\
        RUN --mount=source=lock,target=lock cat lock | tee installed; echo changed >lock";
    for (lock, other, output) in [("1\n", "a", "1\n"), ("1\n", "b", ""), ("2\n", "b", "2\n")] {
        let built = Build::new(dockerfile).file("lock", lock).file("other", other).run(&client).await;
        built.success();
        assert_eq!(built.output, output);
    }
    let script = "find /app /.run-mount* 2>/dev/null; cat /app/installed";
    assert_eq!(sh_in(&client, "built", script).await, "/app\n/app/installed\n2");
}

#[tokio::test]
async fn a_bind_mount_loses_no_dangling_link_and_cannot_be_moved_into_the_image() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    let build = |command: &str| {
        let start = "FROM shell\nRUN mkdir /app && ln -s nowhere /app/token";
        Build::new(format!("{start}\nRUN --mount=source=token,target=/app/token {command}"))
            .file("token", "1")
    };
    build("grep -q 1 /app/token").run(&client).await.success();
    assert_eq!(sh_in(&client, "built", "readlink /app/token").await, "nowhere");
    let moved = build("mv /app /moved").run(&client).await.result.unwrap_err();
    assert!(moved.message().contains("must not move or remove its mount at /app/token"), "{moved}");
}

#[tokio::test]
async fn a_cache_or_a_tmpfs_can_be_removed_but_cannot_be_moved_into_the_image() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    let build = |kind: &str, command: &str| {
        Build::new(format!("FROM shell\nRUN --mount=type={kind},target=/app/c touch /app/c/a && {command}"))
    };
    for (kind, command) in [("cache", "mv /app /moved"), ("tmpfs", "mv /app /moved && mkdir -p /app/c")] {
        let moved = build(kind, command).run(&client).await.result.unwrap_err();
        assert!(moved.message().contains("must not move its mount at /app/c"), "{moved}");
    }
    build("cache", "rm -r /app/c && mkdir /app/kept").run(&client).await.success();
    assert_eq!(sh_in(&client, "built", "ls -A /app").await, "kept");
}

#[tokio::test]
async fn a_mistake_is_refused_with_its_line_before_the_first_step() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    Build::new("FROM shell\nONBUILD EXPOSE ${port:?required}").name("parent").run(&client).await.success();
    for (last, problem) in [
        ("RUN --mount=type=ssh true", "type=ssh is not supported"),
        ("COPY --from=host /etc /etc", "`host`"),
        ("RUN --mount=from=host,target=/host true", "`host`"),
        ("EXPOSE $PATH", "is not a port"),
        ("FROM parent\nCOPY --from=0 /bin /bin", "port: required"),
    ] {
        let built = Build::new(format!("FROM shell\nRUN true\n{last}")).run(&client).await;
        let status = assert_refused(built.result, Code::InvalidArgument, "BAD_DOCKERFILE");
        assert!(built.steps.is_empty() && status.message().contains(problem), "{status}");
        assert_eq!(error_detail(&status, "line"), "3");
    }
    let built = Build::new("FROM shell\nRUN true\nCOPY missing /").file("other", "").run(&client).await;
    built.assert_failed_at(3, "missing");
    assert!(built.steps.is_empty());
}

#[tokio::test]
async fn a_failed_step_shows_its_instruction_its_status_and_the_end_of_its_output_as_text() {
    let daemon = daemon_with_base("").await;
    let command = r"RUN seq 5000; printf '\033[2Jlast words\n' >&2; exit 3";
    let built = Build::new(format!("FROM shell\n\n{command}\nRUN echo never")).run(&daemon.client()).await;
    for part in [command, "status 3", "\n  | 5000\n  | \\u{1b}[2Jlast words"] {
        built.assert_failed_at(3, part);
    }
    assert!(built.output.starts_with("1\n2\n") && built.steps.len() == 2);
}

#[tokio::test]
async fn add_saves_a_download_without_unpacking_it_and_verifies_its_checksum() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    import_base(&daemon, "shell").await;
    let client = daemon.client();
    let add = |flags: &str| {
        Build::new(format!("FROM shell\nADD {flags} http://open.test/files/a.tar /in/")).allow(&["open.test"])
    };
    // This is the hash of 1024 zero bytes, which are an empty tar archive.
    let checksum = "--checksum=sha256:5f70bf18a086007016e948b04aed3b82103a36bea41755b6cddfaf10ace3c6ef";
    fs::write(internet.path("files/a.tar"), [0; 1024]).unwrap();
    for (flags, is_cached) in [("", false), ("", true), (checksum, false)] {
        let built = add(flags).run(&client).await;
        assert!(built.result.is_ok() && built.steps[1].cached == is_cached, "{:?}", built.result);
    }
    assert_eq!(sh_in(&client, "built", "stat -c '%s %a %u' /in/a.tar").await, "1024 600 0");

    fs::write(internet.path("files/a.tar"), "changed").unwrap();
    assert!(!add("").run(&client).await.steps[1].cached && add(checksum).run(&client).await.steps[1].cached);
    add(checksum)
        .with(|start| start.no_cache = true)
        .run(&client)
        .await
        .assert_failed_at(2, "does not match");
    for flags in ["", checksum] {
        add(flags).allow(&[]).run(&client).await.assert_failed_at(2, "allowlist");
    }
}
