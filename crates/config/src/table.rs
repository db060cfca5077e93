//! Reads keys from the tables of the config file. Each module for a table does its reading through [`Table`].
//!
//! Reading never fails. A bad value is added to the [`Report`] and then counts as absent, so that one pass
//! finds every error. The report also gets the effective value of each key, which `config show` prints.

use serde_json::{Map, Number, Value};
use toml::de::DeTable;

use super::findings::{Report, Severity};
use super::item::{Item, Parser};
use sandboxd_model::limits::Bounds;
use sandboxd_model::{clip, closest_name};

/// Parses a number, a size or a duration, and checks its range.
pub type QuantityParser<T> = fn(&str, &Bounds<T>) -> Result<T, String>;

/// A table of the file. A table that the file lacks is empty.
pub struct Table<'a> {
    report: &'a Report,
    path: Vec<&'a str>,
    offset: usize,
    /// The inherited items come first, so the last item with a given name is the effective one.
    pub items: Vec<Item<'a>>,
    /// The valid keys that were suggested in place of unknown ones.
    misspelt: Vec<&'a str>,
    /// Whether the table is misspelt or is not a table, so that its intended keys are unknown.
    pub is_malformed: bool,
}

/// A setting's default, and the most that a request may ask for instead.
pub struct DefaultAndMax<T> {
    pub default: T,
    pub max: T,
}

impl<'a> Table<'a> {
    /// Returns the top-level table, in which only `keys` are valid.
    pub fn root(report: &'a Report, document: &'a DeTable<'a>, keys: &[&'a str]) -> Self {
        let mut root = Self::empty(report, Vec::new(), 0);
        root.add_items("", document, keys);
        root
    }

    fn empty(report: &'a Report, path: Vec<&'a str>, offset: usize) -> Self {
        Self { report, path, offset, items: Vec::new(), misspelt: Vec::new(), is_malformed: false }
    }

    /// Adds the items of `table`, and reports those that are not among `keys`. If `keys` is empty, every key
    /// is valid.
    fn add_items(&mut self, prefix: &str, table: &'a DeTable<'a>, keys: &[&'a str]) {
        for (name, value) in table {
            let (offset, name) = (name.span().start, &name.get_ref()[..]);
            let key = format!("{prefix}{}", quote_key(name));
            let item = Item { report: self.report, name, key, offset, value: value.get_ref() };
            match closest_name(name, keys.iter().copied()).filter(|_| !keys.contains(&name)) {
                Some(nearest) => {
                    item.error(&format!("unknown key; did you mean `{nearest}`?"));
                    self.misspelt.push(nearest);
                }
                None => self.items.push(item),
            }
        }
    }

    /// Returns the table `name`, in which only `keys` are valid. It is merged with an inherited table.
    pub fn table(&self, name: &'a str, keys: &[&'a str]) -> Self {
        let mut table = Self::empty(self.report, [&self.path[..], &[name]].concat(), self.offset);
        table.is_malformed = self.misspelt.contains(&name) || (self.is_malformed && !self.has(name));
        for item in self.items.iter().filter(|item| item.name == name) {
            table.offset = item.offset;
            match item.value.as_table() {
                Some(own) => table.add_items(&format!("{}.", item.key), own, keys),
                None => {
                    item.wrong_type("a table");
                    table.is_malformed = true;
                }
            }
        }
        table
    }

    /// Returns the table `name`, whose keys are chosen by the operator.
    pub fn map(&self, name: &'a str) -> Self {
        self.table(name, &[])
    }

    /// Returns each table within this one, such as each `[users.NAME]` within `users`.
    pub fn tables(&self, keys: &[&'a str]) -> Vec<Self> {
        self.items.iter().for_each(|item| self.record(item.name, Map::new().into()));
        self.items.iter().map(|item| self.table(item.name, keys)).collect()
    }

    /// Gives this table the keys of `base` that `is_inherited` selects. The table's own keys override them.
    pub fn inherit(&mut self, base: &Self, is_inherited: &dyn Fn(&str) -> bool) {
        self.items.splice(..0, base.items.iter().filter(|item| is_inherited(item.name)).cloned());
    }

    /// Returns the last part of the table's key.
    pub fn name(&self) -> &'a str {
        self.path.last().copied().unwrap_or_default()
    }

    pub fn parse_name<T>(&self, parse: Parser<T>) -> Option<T> {
        parse(self.name()).map_err(|problem| self.error(&problem)).ok()
    }

    /// Reports a problem with the table as a whole.
    pub fn report(&self, severity: Severity, problem: &str) {
        let key = Vec::from_iter(self.path.iter().map(|name| quote_key(name))).join(".");
        self.report.add(self.offset, severity, format!("{key}: {problem}"));
    }

    pub fn error(&self, problem: &str) {
        self.report(Severity::Error, problem);
    }

    pub fn item(&self, key: &str) -> Option<&Item<'a>> {
        self.items.iter().rfind(|item| item.name == key)
    }

    /// Whether `key` is set, even to a bad value.
    pub fn has(&self, key: &str) -> bool {
        self.item(key).is_some()
    }

    /// Whether `key` is absent, and no error that has been reported could be the reason. Check this before
    /// reporting a missing key, so that a typo does not cause a second error.
    pub fn is_certainly_absent(&self, key: &str) -> bool {
        !(self.has(key) || self.is_malformed || self.misspelt.contains(&key))
    }

    /// Returns the length of the list `key`, if it is set and is a list.
    pub fn list_len(&self, key: &str) -> Option<usize> {
        Some(self.item(key)?.value.as_array()?.len())
    }

    /// Sets the effective value of `key`. The methods that read a key do this themselves.
    pub fn record(&self, key: &str, value: Value) {
        let mut settings = self.report.settings.borrow_mut();
        self.path.iter().fold(&mut *settings, |table, name| &mut table[*name])[key] = value;
    }

    /// Reads a string or a number that has no default.
    pub fn get<T>(&self, key: &str, parse: Parser<T>) -> Option<T> {
        let item = self.item(key)?;
        self.record(key, item.as_written());
        item.parse(parse)
    }

    pub fn get_or<T>(&self, key: &str, parse: Parser<T>, default: &str) -> T {
        self.get(key, parse).unwrap_or_else(|| {
            self.record(key, default.into());
            parse(default).expect("a built-in default is valid")
        })
    }

    /// Reads a boolean that has no default.
    pub fn flag(&self, key: &str) -> Option<bool> {
        let item = self.item(key)?;
        let flag = item.value.as_bool();
        match flag {
            Some(flag) => self.record(key, flag.into()),
            None => item.wrong_type("true or false"),
        }
        flag
    }

    pub fn flag_or(&self, key: &str, default: bool) -> bool {
        let flag = self.flag(key).unwrap_or(default);
        self.record(key, flag.into());
        flag
    }

    /// Like [`Self::flag_or`], but returns `None` if the key is misspelt or is not a boolean. The checks that
    /// depend on the flag can then be skipped, so that one mistake gives one error.
    pub fn valid_flag_or(&self, key: &str, default: bool) -> Option<bool> {
        if self.is_certainly_absent(key) { Some(self.flag_or(key, default)) } else { self.flag(key) }
    }

    /// Reads a list that is empty by default.
    pub fn list<T>(&self, key: &str, parse: Parser<T>) -> Vec<T> {
        let elements = self.elements(key);
        self.record(key, elements.iter().map(Item::as_written).collect());
        elements.iter().filter_map(|element| element.parse(parse)).collect()
    }

    /// Reads a list whose absence means something other than an empty list.
    pub fn optional_list<T>(&self, key: &str, parse: Parser<T>) -> Option<Vec<T>> {
        self.has(key).then(|| self.list(key, parse))
    }

    pub fn elements(&self, key: &str) -> Vec<Item<'a>> {
        self.item(key).map(Item::elements).unwrap_or_default()
    }

    /// Reads a number, a size or a duration that has no default.
    pub fn quantity<T: Copy>(&self, key: &str, parse: QuantityParser<T>, bounds: &Bounds<T>) -> Option<T> {
        let value = self.item(key)?.parse(&|text| parse(text, bounds))?;
        Some(self.record_quantity(key, bounds, value))
    }

    pub fn quantity_or<T: Copy>(
        &self,
        key: &str,
        parse: QuantityParser<T>,
        bounds: &Bounds<T>,
        default: T,
    ) -> T {
        self.record_quantity(key, bounds, self.quantity(key, parse, bounds).unwrap_or(default))
    }

    fn record_quantity<T: Copy>(&self, key: &str, bounds: &Bounds<T>, value: T) -> T {
        let text = (bounds.show)(value);
        // The config has no unit `bytes`, so such a size is written as a plain number.
        let number = text.trim_end_matches(" bytes").parse::<Number>();
        self.record(key, number.map_or(text.into(), Value::Number));
        value
    }

    /// Reads the default `key`, and its maximum `max_key` in `max_table`. If the operator has set only one of
    /// the two and it conflicts with the other's built-in value, both get the operator's value.
    pub fn default_and_max<T: PartialOrd + Copy>(
        &self,
        key: &str,
        (max_table, max_key): (&Self, &str),
        parse: QuantityParser<T>,
        bounds: &Bounds<T>,
        [built_in_default, built_in_max]: [T; 2],
    ) -> DefaultAndMax<T> {
        // Keys are shown in the order in which they are first recorded, and the default should come first.
        self.record(key, Value::Null);
        let given = (self.quantity(key, parse, bounds), max_table.quantity(max_key, parse, bounds));
        let (mut default, mut max) = (given.0.unwrap_or(built_in_default), given.1.unwrap_or(built_in_max));
        match (given, self.item(key).zip(max_table.item(max_key))) {
            _ if default <= max => {}
            ((Some(_), Some(_)), Some((item, max_item))) => item.error(&format!(
                "{} is above its max of {}; lower it or raise {}",
                (bounds.show)(default),
                (bounds.show)(max),
                max_item.key
            )),
            ((None, _), _) => default = max,
            _ => max = default,
        }
        DefaultAndMax {
            default: self.record_quantity(key, bounds, default),
            max: max_table.record_quantity(max_key, bounds, max),
        }
    }
}

/// Returns one part of a dotted key as TOML writes it.
fn quote_key(name: &str) -> String {
    match !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
        true => clip(name, 128),
        false => format!("\"{}\"", clip(name, 128)),
    }
}
