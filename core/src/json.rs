//! Lines of JSON, as the values of each field. `jiter` parses them.
//!
//! A field holds only the values that are written, so memory is in proportion to the text.

use foldhash::HashMap;
use jiter::{Jiter, JiterError, NumberAny, NumberInt, Peek};

/// The kinds of value, as bits. Null has none. `sources/jsonl/shapes.py` has the same.
pub const INT: u8 = 1;
/// An integer that a float would round.
pub const LONG: u8 = 2;
pub const FLOAT: u8 = 4;
/// An integer beyond 64 bits.
pub const HUGE: u8 = 8;
pub const BOOL: u8 = 16;
pub const TEXT: u8 = 32;
pub const OBJECT: u8 = 64;
pub const ARRAY: u8 = 128;
const ANY: u8 = u8::MAX;

#[derive(Debug)]
pub enum Refusal {
    Broken(String),
    NoObject,
    TooDeep,
    TooWide,
    /// The field's number, and the integer.
    Rounded(usize, i64),
}

impl From<JiterError> for Refusal {
    fn from(error: JiterError) -> Self {
        Self::Broken(error.error_type.to_string())
    }
}

pub struct Rules {
    pub deepest: usize,
    pub most_fields: usize,
    pub missing_texts: Vec<String>,
    pub missing_numbers: Vec<f64>,
}

/// A field of some objects, or without a name, the items of some arrays. The first is the lines.
#[derive(Default)]
pub struct Field {
    pub parent: usize,
    pub name: Option<String>,
    /// For each value, which of the parent's values it lies in.
    pub places: Vec<i64>,
    /// For each value: the integer, the boolean, the float's bits or the text's length.
    pub words: Vec<i64>,
    pub text: Vec<u8>,
    kinds: Vec<u8>,
    /// Values of other kinds become null. If it is `TEXT`, they become text as they are written.
    wanted: u8,
    children: HashMap<String, usize>,
    items: Option<usize>,
    /// What last came first in this field, and what last came after it.
    guesses: [Guess; 2],
}

/// Most objects have their fields in the order of the one before, and spelt alike.
#[derive(Default)]
struct Guess {
    field: usize,
    /// The text from the brace or the comma up to the value, which need not be parsed twice.
    lead: Vec<u8>,
}

impl Field {
    /// Makes the words floats if any is one.
    /// Gives the kinds, the number of nulls, and Arrow's bits for the values that are not null.
    pub fn finish(&mut self) -> (u8, usize, Vec<u8>) {
        let seen = self.kinds.iter().fold(0, |all, kind| all | kind);
        if seen & FLOAT != 0 {
            for (word, &kind) in self.words.iter_mut().zip(&self.kinds) {
                *word = if kind == FLOAT { *word } else { (*word as f64).to_bits() as i64 };
            }
        }
        let bits = |eight: &[u8]| eight.iter().rfold(0, |all, &k| all << 1 | u8::from(k != 0));
        let n_nulls = self.kinds.iter().filter(|&&kind| kind == 0).count();
        (seen, n_nulls, self.kinds.chunks(8).map(bits).collect())
    }
}

/// A field's parent, its name, and the kinds that are wanted of it.
pub type Wanted = (usize, Option<String>, u8);

/// The `wanted` fields, which are numbered from 1, or else all. A refusal has its line's offset.
pub fn fields_of(
    data: &[u8],
    wanted: Option<Vec<Wanted>>,
    rules: &Rules,
) -> Result<Vec<Field>, (usize, Refusal)> {
    let fields = vec![Field { wanted: ANY, ..Field::default() }];
    let n_wanted = wanted.as_ref().map_or(usize::MAX, |wanted| 1 + wanted.len());
    let mut tree = Tree { fields, rules, n_wanted, n_named: 0 };
    for (parent, name, kinds) in wanted.into_iter().flatten() {
        tree.add(parent, name, kinds);
    }
    let mut start = 0;
    for end in memchr::memchr2_iter(b'\n', b'\r', data).chain([data.len()]) {
        tree.line(&data[start..end]).map_err(|refusal| (start, refusal))?;
        start = end + 1;
    }
    tree.fields.truncate(n_wanted);
    Ok(tree.fields)
}

struct Tree<'a> {
    fields: Vec<Field>,
    rules: &'a Rules,
    /// Later fields are only passed over.
    n_wanted: usize,
    n_named: usize,
}

/// What follows the value that was read.
type Rest<'a> = Result<&'a [u8], Refusal>;

#[inline(always)]
fn parser_of(text: &[u8]) -> Jiter<'_> {
    Jiter::new(text).with_allow_inf_nan()
}

impl Tree<'_> {
    fn add(&mut self, parent: usize, name: Option<String>, wanted: u8) -> usize {
        let number = self.fields.len();
        match &name {
            Some(name) => _ = self.fields[parent].children.insert(name.clone(), number),
            None => self.fields[parent].items = Some(number),
        }
        self.fields.push(Field { parent, name, wanted, ..Field::default() });
        number
    }

    fn line(&mut self, mut line: &[u8]) -> Result<(), Refusal> {
        loop {
            // Files that were joined end to end keep their marks, and may share a line.
            line = line.trim_ascii_start();
            line = line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(line).trim_ascii_start();
            if line.is_empty() {
                return Ok(());
            }
            if line[0] != b'{' {
                return Err(Refusal::NoObject);
            }
            line = self.value(line, 0, self.fields[0].kinds.len(), 1)?;
        }
    }

    /// Adds the first value in `text` to the field `at`. It lies in its parent's value `place`.
    #[inline(always)]
    fn value<'t>(&mut self, mut text: &'t [u8], at: usize, place: usize, depth: usize) -> Rest<'t> {
        while let [b' ' | b'\t', rest @ ..] = text {
            text = rest;
        }
        let peek = Peek::new(text.first().copied().unwrap_or_default());
        let (mut parser, mut rest) = (parser_of(text), text);
        if at >= self.n_wanted {
            match peek {
                Peek::String => _ = parser.known_bytes()?,
                _ => parser.known_skip(peek)?,
            }
            return Ok(&text[parser.current_index()..]);
        }
        let (mut kind, mut word) = match peek {
            Peek::Null => parser.known_null().map(|()| (0, 0))?,
            Peek::True | Peek::False => (BOOL, i64::from(parser.known_bool(peek)?)),
            Peek::String => self.text(parser.known_str()?, at),
            Peek::Object | Peek::Array if depth > self.rules.deepest => {
                return Err(Refusal::TooDeep);
            }
            Peek::Object => {
                rest = self.object(text, at, depth)?;
                (OBJECT, 0)
            }
            Peek::Array => {
                rest = self.array(text, at, depth)?;
                (ARRAY, 0)
            }
            _ => self.number(&mut parser, peek)?,
        };
        rest = &rest[parser.current_index()..];
        let field = &mut self.fields[at];
        if kind & field.wanted == 0 && kind != 0 {
            (kind, word) = match (field.wanted, kind) {
                (TEXT, _) => {
                    let written = &text[..text.len() - rest.len()];
                    field.text.extend_from_slice(written);
                    (TEXT, written.len() as i64)
                }
                (FLOAT, INT) => (FLOAT, (word as f64).to_bits() as i64),
                (FLOAT, LONG) => return Err(Refusal::Rounded(at, word)),
                _ => (0, 0),
            };
        }
        field.places.push(place as i64);
        field.kinds.push(kind);
        field.words.push(word);
        Ok(rest)
    }

    #[inline(always)]
    fn text(&mut self, text: &str, at: usize) -> (u8, i64) {
        let field = &mut self.fields[at];
        if field.wanted & TEXT == 0 || self.rules.missing_texts.iter().any(|own| own == text.trim())
        {
            return (0, 0);
        }
        field.text.extend_from_slice(text.as_bytes());
        (TEXT, text.len() as i64)
    }

    #[inline(always)]
    fn number(&self, parser: &mut Jiter, peek: Peek) -> Result<(u8, i64), Refusal> {
        if !peek.is_num() {
            return Err(Refusal::Broken("expected a value".into()));
        }
        let number = match parser.known_number(peek) {
            Ok(number) => number,
            // The parser stays where it was. It may give up on an integer of 19 digits.
            Err(_) => match String::from_utf8_lossy(parser.known_number_bytes(peek)?).parse() {
                Ok(whole) => NumberAny::Int(NumberInt::Int(whole)),
                Err(_) => return Ok((HUGE, 0)),
            },
        };
        let (kind, word, float) = match number {
            NumberAny::Float(float) => (FLOAT, float.to_bits() as i64, float),
            NumberAny::Int(NumberInt::Int(whole)) => {
                let fits = whole.unsigned_abs() <= 1 << 53 || whole as f64 as i128 == whole as i128;
                (if fits { INT } else { LONG }, whole, whole as f64)
            }
        };
        let is_missing = kind != LONG && self.rules.missing_numbers.contains(&float);
        Ok(if is_missing { (0, 0) } else { (kind, word) })
    }

    fn object<'t>(&mut self, mut text: &'t [u8], at: usize, depth: usize) -> Rest<'t> {
        let (place, mut last, mut is_later) = (self.fields[at].kinds.len(), at, false);
        loop {
            if let [b'}', rest @ ..] = text {
                return Ok(rest);
            }
            let guess = &self.fields[last].guesses[usize::from(is_later)];
            let (child, n_bytes) = if guess.field > 0 && text.starts_with(&guess.lead) {
                (guess.field, guess.lead.len())
            } else {
                let mut parser = parser_of(text);
                let key = if is_later { parser.next_key()? } else { parser.known_object()? };
                let Some(name) = key else { return Ok(&text[parser.current_index()..]) };
                let child = self.child(at, name)?;
                parser.peek()?;
                let guess = &mut self.fields[last].guesses[usize::from(is_later)];
                guess.field = child;
                parser.slice_to_current(0).clone_into(&mut guess.lead);
                (child, guess.lead.len())
            };
            if self.fields[child].places.last() == Some(&(place as i64)) {
                self.forget(child, place);
            }
            text = self.value(&text[n_bytes..], child, place, depth + 1)?;
            (last, is_later) = (child, true);
        }
    }

    fn child(&mut self, at: usize, name: &str) -> Result<usize, Refusal> {
        match self.fields[at].children.get(name) {
            Some(&found) => Ok(found),
            None if self.n_named == self.rules.most_fields => Err(Refusal::TooWide),
            None => {
                self.n_named += 1;
                Ok(self.add(at, Some(name.into()), ANY))
            }
        }
    }

    fn array<'t>(&mut self, mut text: &'t [u8], at: usize, depth: usize) -> Rest<'t> {
        let (place, known) = (self.fields[at].kinds.len(), self.fields[at].items);
        let items = known.unwrap_or_else(|| self.add(at, None, ANY));
        let mut parser = parser_of(text);
        let mut next = parser.known_array()?;
        while next.is_some() {
            text = self.value(&text[parser.current_index()..], items, place, depth + 1)?;
            parser = parser_of(text);
            next = parser.array_step()?;
        }
        Ok(&text[parser.current_index()..])
    }

    /// Drops the values in the parent's `place` and after: of two with one name, the last counts.
    #[cold]
    fn forget(&mut self, at: usize, place: usize) {
        let field = &mut self.fields[at];
        let n_left = field.places.partition_point(|&own| own < place as i64);
        field.places.truncate(n_left);
        let dropped = field.kinds.drain(n_left..).zip(field.words.drain(n_left..));
        let (mut kinds, mut n_bytes) = (0, 0);
        for (kind, word) in dropped {
            (kinds, n_bytes) = (kinds | kind, n_bytes + if kind == TEXT { word } else { 0 });
        }
        field.text.truncate(field.text.len() - n_bytes as usize);
        if kinds & (OBJECT | ARRAY) != 0 {
            let inner: Vec<_> = field.children.values().copied().chain(field.items).collect();
            inner.into_iter().for_each(|child| self.forget(child, n_left));
        }
    }
}
