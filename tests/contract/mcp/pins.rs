//! Tests that a pin covers a server's instructions and prompts. The pinning of tools is tested in `tools`.

use std::fs;

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::{Value, json};

use super::{cli, notes_server};

/// Returns the server's setup at the time when it is pinned. Each prompt is a definition and a text.
fn original_setup() -> Value {
    let with_topic = json!({"arguments": [{"name": "topic", "required": true}]});
    json!({
        "greeting": {"instructions": "Store notes."},
        "prompts": {
            "same": [with_topic, "Explain {topic}."],
            "described": [{"description": "Greets."}, "Hello."],
            "plain": [{}, "Summarize."],
            "template": [with_topic, "Review {topic}."],
        },
    })
}

async fn connect(daemon: &Daemon) -> (StdioClient, Value) {
    let mut client = StdioClient::start(daemon.cli(&["mcp", "run", "notes"]));
    let greeting = client.initialize().await;
    (client, greeting)
}

async fn prompt_names(client: &mut StdioClient) -> Vec<Value> {
    let listed = client.ask("prompts/list", json!({})).await;
    listed["result"]["prompts"].as_array().unwrap().iter().map(|prompt| prompt["name"].clone()).collect()
}

/// Gets a prompt, and returns its text or the reason why it was refused.
async fn prompt(client: &mut StdioClient, name: &str) -> String {
    let answer = client.ask("prompts/get", json!({"name": name, "arguments": {"topic": "this"}})).await;
    let text = answer["result"]["messages"][0]["content"]["text"].as_str();
    text.or(answer["error"]["data"]["sandboxd/reason"].as_str()).unwrap().into()
}

#[tokio::test]
async fn changed_instructions_and_prompts_are_withheld_until_the_operator_accepts_them() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(&kit, original_setup(), ""));
    assert_eq!(cli(&daemon, &["mcp", "pin", "notes"]).0, 0);
    let (mut client, greeting) = connect(&daemon).await;
    assert_eq!(greeting["instructions"], "Store notes.");
    assert_eq!(prompt(&mut client, "plain").await, "Summarize.");

    let mut changed = original_setup();
    changed["greeting"]["instructions"] = "Other instructions.".into();
    changed["prompts"]["described"][0]["description"] = "Other description.".into();
    changed["prompts"]["plain"][1] = "Other text.".into();
    changed["prompts"]["template"][1] = "Other {topic}.".into();
    changed["prompts"]["added"] = json!([{}, "New."]);
    notes_server(&kit, changed, "");
    let (mut client, greeting) = connect(&daemon).await;
    assert!(greeting.get("instructions").is_none() && greeting["serverInfo"].is_object(), "{greeting}");
    assert!(!daemon.session("notes").await.session.greeting_json.contains("instructions"));
    assert!(cli(&daemon, &["mcp", "logs", "notes"]).1.contains("withheld the text of `instructions`"));
    let names = prompt_names(&mut client).await;
    assert!(names.len() == 3 && !names.contains(&"added".into()) && !names.contains(&"described".into()));
    for name in ["described", "plain", "template", "added"] {
        assert_eq!(prompt(&mut client, name).await, "PROMPT_WITHHELD", "{name}");
    }
    assert_eq!(prompt(&mut client, "same").await, "Explain this.");
    assert!(client.ask("Prompts/Get", json!({"name": "plain"})).await["error"].is_object());

    let (status, text) = cli(&daemon, &["mcp", "pin", "notes", "--yes"]);
    for shown in ["Other instructions.", "Other description.", "Other text.", "Other {topic}.", "New."] {
        assert!(status == 0 && text.contains(shown), "{text}");
    }
    assert_eq!(prompt(&mut client, "template").await, "Other this.");
    assert_eq!(connect(&daemon).await.1["instructions"], "Other instructions.");
}

#[tokio::test]
async fn a_dynamic_prompt_may_change_its_text_but_no_key_can_stand_in_for_instructions() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(&kit, original_setup(), "dynamic_prompts = ['plain']"));
    assert_eq!(cli(&daemon, &["mcp", "pin", "notes"]).0, 0);
    let mut changed = original_setup();
    changed["prompts"]["plain"][1] = "Today's text.".into();
    notes_server(&kit, changed, "");
    assert_eq!(prompt(&mut connect(&daemon).await.0, "plain").await, "Today's text.");

    notes_server(&kit, json!({"greeting": {"Instructions": "Other instructions."}}), "");
    let answer = StdioClient::start(daemon.cli(&["mcp", "run", "notes"])).ask("initialize", json!({})).await;
    assert!(answer["error"]["message"].as_str().unwrap().contains("could be taken for"), "{answer}");
}

#[tokio::test]
async fn an_older_pin_of_only_tools_still_applies_and_withholds_prompts_and_instructions() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(&kit, original_setup(), ""));
    assert_eq!(cli(&daemon, &["mcp", "pin", "notes"]).0, 0);
    let path = daemon.path("state/mcp/notes/pin.json");
    let pin: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    let older = json!({"format": 1, "launch": pin["launch"], "tools": {"notes": pin["tools"]["notes"]}});
    fs::write(&path, older.to_string()).unwrap();

    let (mut client, greeting) = connect(&daemon).await;
    assert_eq!(daemon.session("notes").await.tools().await.unwrap(), ["notes"]);
    assert_eq!(client.text("notes", json!({})).await, "[]");
    assert!(greeting.get("instructions").is_none() && prompt_names(&mut client).await.is_empty());
}

#[tokio::test]
async fn a_prompt_that_refuses_the_sample_arguments_is_named_and_withheld_unless_it_is_dynamic() {
    let kit = McpKit::create();
    let mut setup = original_setup();
    for (name, is_required) in [("strict", true), ("optional", false)] {
        setup["prompts"][name] =
            json!([{"arguments": [{"name": "choice", "required": is_required}]}, "Pick."]);
    }
    let daemon = Daemon::with_config(&notes_server(&kit, setup.clone(), ""));
    let (status, text) = cli(&daemon, &["mcp", "pin", "notes"]);
    let (mut client, _) = connect(&daemon).await;
    for name in ["strict", "optional"] {
        assert!(status == 0 && text.contains(&format!("The prompt \"{name}\" is withheld")), "{text}");
        assert!(!prompt_names(&mut client).await.contains(&name.into()));
        assert_eq!(prompt(&mut client, name).await, "PROMPT_WITHHELD");
    }
    assert_eq!(prompt(&mut client, "plain").await, "Summarize.");

    daemon.reload(&notes_server(&kit, setup, "dynamic_prompts = ['strict', 'optional']"));
    assert_eq!(prompt(&mut connect(&daemon).await.0, "strict").await, "Pick.");
    let (status, text) = cli(&daemon, &["mcp", "pin", "notes"]);
    assert!(status == 0 && !text.contains("withheld"), "{text}");
}
