//! The formats of the API keys and tokens that their issuers make recognizable, usually by a prefix.

use std::sync::LazyLock;

use regex::Regex;

use super::{Report, compile};

/// In these patterns, `\w` and `\b` are ASCII. A pattern gives the least that a token has, and a match then
/// takes all the token characters that follow. That redacts a longer token whole, and keeps the search
/// linear, because it never returns into a run of characters that it has already read to its end.
#[rustfmt::skip]
const FORMATS: &[(&str, &str)] = &[
    ("1Password", r"ops_eyJ[\w+/=]{40,}"),
    ("Adobe", r"\bp8e-\w{32}"),
    ("age", r"AGE-SECRET-KEY-1[0-9A-Z]{50}"),
    ("Airtable", r"\bpat[A-Za-z0-9]{14}\.[0-9a-f]{64}"),
    ("Alibaba Cloud", r"\bLTAI[A-Za-z0-9]{16}"),
    ("Amazon Bedrock", r"\bABSK[\w+/=]{100,}|bedrock-api-key-[\w+/=]{28,}"),
    ("Anthropic, OpenAI and others", r"\bsk-[\w-]{32}"),
    ("Artifactory", r"\b(?:AKCp|cmVmdGtu)[A-Za-z0-9]{50}"),
    ("Atlassian", r"ATATT3[\w=-]{40,}"),
    ("AWS", r"\b(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b"),
    ("Azure", r"\b[\w~.]{3}[0-9]Q~[\w~.-]{31,}"),
    ("Bitbucket", r"\bBBDC-[\w+/=]{32,}"),
    ("Brevo", r"xkeysib-[0-9a-f]{64}"),
    ("Buildkite", r"\bbk(?:ua|aa|ar|ct|pt)_[\w-]{40}"),
    ("Cerebras", r"\bcsk-[a-z0-9]{48}"),
    ("CircleCI", r"CCIPAT_\w{60}"),
    ("Clojars", r"CLOJARS_[0-9a-z]{60}"),
    ("crates.io", r"\bcio[A-Za-z0-9]{32}\b"),
    ("Databricks", r"\bdapi[0-9a-f]{32}"),
    ("DigitalOcean", r"do[opr]_v1_[0-9a-f]{64}"),
    ("Discord webhook", r"discord(?:app)?\.com/api/webhooks/[0-9]+/[\w-]{40}"),
    ("Discord", r"\b[MNO][\w-]{23,25}\.[\w-]{6}\.[\w-]{27}"),
    ("Docker Hub", r"dckr_[po]at_[\w-]{24}"),
    ("Docker Swarm", r"SWM(?:TKN|KEY)-1-[\w+/-]{40,}"),
    ("Doppler", r"\bdp\.(?:pt|st|ct|sa)\.[\w.-]{40,}"),
    ("Dynatrace", r"\bdt0c01\.\w{24}\.\w{64}"),
    ("Elastic", r"\bessu_[\w=-]{60,}"),
    ("Facebook", r"\bEAA[A-Za-z0-9]{100}"),
    ("Figma", r"figd_[\w-]{36}"),
    ("Fly.io", r"FlyV1 [\w=,/+-]{100,}"),
    ("Gemini", r"\bAQ\.Ab8RN6[\w-]{44}"),
    ("GitHub", r"gh[pousr]_\w{36}|github_pat_\w{40}"),
    ("GitLab", r"\bgl(?:pat|dt|rt|ptt|ft|cbt|oas|soat|imt|agent)-[\w.-]{20,}|GR1348941[\w-]{20}"),
    ("Google", r"\bAIza[\w-]{35}|GOCSPX-[\w-]{24}|\bya29\.[\w.-]{30,}"),
    ("Grafana", r"\bglsa_\w{32}|\bglc_[\w+/=]{32,}"),
    ("Groq", r"\bgsk_[A-Za-z0-9]{48}"),
    ("HashiCorp", r"\bhv[sbr]\.[\w-]{24}|\b[A-Za-z0-9]{14}\.atlasv1\.[\w-]{40}"),
    ("Heroku", r"HRKU-[\w-]{58}"),
    ("Hugging Face", r"\bhf_[A-Za-z0-9]{34}"),
    ("JSON Web Token", r"\beyJ[\w-]{8,}={0,2}\.ey[\w-]{8,}={0,2}\.[\w-]*"),
    ("LangSmith", r"lsv2_(?:pt|sk)_[0-9a-f]{32}"),
    ("Linear", r"lin_(?:api|oauth)_[A-Za-z0-9]{40}"),
    ("Mailchimp", r"\b[0-9a-f]{32}-us[0-9]{1,2}\b"),
    ("Mailgun", r"\bkey-[0-9a-f]{32}\b"),
    ("MongoDB Atlas", r"mdb_sa_sk_[\w-]{40}"),
    ("Netlify", r"\bnfp_[A-Za-z0-9]{36}"),
    ("New Relic", r"\bNRAK-[A-Z0-9]{27}"),
    ("Notion", r"\b(?:ntn|secret)_[A-Za-z0-9]{43}"),
    ("npm", r"\bnpm_[A-Za-z0-9]{36}"),
    ("NuGet", r"\boy2[a-z2-7]{43}\b"),
    ("NVIDIA", r"\bnvapi-[\w-]{60}"),
    ("OpenShift", r"\bsha256~[\w-]{43}"),
    ("Perplexity", r"\bpplx-[A-Za-z0-9]{40}"),
    ("PlanetScale", r"pscale_(?:tkn|pw|oauth)_[\w.-]{32,}"),
    ("Postman", r"PMAK-[0-9a-f]{24}-[0-9a-f]{34}"),
    ("Pulumi", r"\bpul-[0-9a-f]{40}"),
    ("PyPI", r"pypi-AgE[\w-]{50}"),
    ("Replicate", r"\br8_[A-Za-z0-9]{37}"),
    ("RubyGems", r"rubygems_[0-9a-f]{48}"),
    ("Salesforce", r"\b00[A-Za-z0-9]{13}![\w.-]{80,}"),
    ("SendGrid", r"\bSG\.[\w-]{22}\.[\w-]{43}"),
    ("Sentry", r"sntry[su]_[\w+/=]{40,}"),
    ("Shopify", r"shp(?:at|ca|pa|ss)_[0-9a-fA-F]{32}"),
    ("Slack webhook", r"hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]{24,}"),
    ("Slack", r"\b(?:xox[abceoprs]|xapp)-[0-9][\w-]{10}|\bxoxd-[\w%+/=-]{80,}"),
    ("Sourcegraph", r"\bsgp_\w{40}"),
    ("Square", r"\bsq0(?:atp|csp)-[\w-]{22}"),
    ("Stripe", r"\b[sr]k_(?:live|test|prod)_[A-Za-z0-9]{16}|\bwhsec_[A-Za-z0-9+/=]{24,}"),
    ("Supabase", r"\bsbp_[0-9a-f]{40}|sb_secret_[\w-]{24}"),
    ("Tailscale", r"\btskey-[a-z]+-[\w-]{24}"),
    ("Telegram", r"(?:\b|bot)[0-9]{8,10}:AA[\w-]{33}"),
    ("Twilio", r"\bSK[0-9a-f]{32}\b"),
    ("Vercel", r"\bvc[aikpr]_[\w-]{56}"),
    ("Weights & Biases", r"wandb_v1_\w{70}"),
    ("xAI", r"\bxai-[A-Za-z0-9]{60}"),
];

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let patterns: Vec<_> = FORMATS.iter().map(|(_issuer, pattern)| *pattern).collect();
    compile(&format!(r"(?-u)(?:{})[\w-]*", patterns.join("|")))
});

/// Most other issuers write a prefix in lower case, and then at least 32 random letters and digits.
static PREFIXED: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?-u)\b[a-z]{2,12}(?:[_-][a-z0-9]{1,12}){0,2}[_-][A-Za-z0-9]{32}[\w-]*"));

pub fn detect(text: &str, report: Report) {
    // A name such as `sk-learn-compatible-estimators-for-all` has the prefix of a token, but is not random.
    let is_words = |token: &str| token.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    TOKEN.find_iter(text).filter(|token| !is_words(token.as_str())).for_each(|token| report(token.range()));
    for token in PREFIXED.find_iter(text) {
        let is_inside_other_text = text[..token.start()].ends_with('-');
        let longest_part = token.as_str().split(['_', '-']).max_by_key(|part| part.len()).unwrap_or_default();
        if !is_inside_other_text && is_random(longest_part) {
            report(token.range());
        }
    }
}

/// Hashes are in one case. A name in camel case has few capitals, or has words between them, whereas random
/// text has fewer than two small letters in a row on average.
fn is_random(text: &str) -> bool {
    let count = |test: fn(&u8) -> bool| text.bytes().filter(test).count();
    let (small, capitals) = (count(u8::is_ascii_lowercase), count(u8::is_ascii_uppercase));
    let words = text.split(|c: char| !c.is_ascii_lowercase()).filter(|word| !word.is_empty()).count();
    count(u8::is_ascii_digit) > 0 && small.min(capitals) * 4 >= text.len() && small < 3 * words
}
