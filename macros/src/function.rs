//! Splits a function's tokens into the few parts that the attribute needs. A parser would take longer to build
//! than the rest of the library.

use proc_macro2::{Delimiter, Group, Ident, TokenStream, TokenTree};
use quote::{ToTokens, quote};

pub struct Function {
    /// Each is the part in square brackets.
    pub attributes: Vec<Group>,
    /// All between those and the body.
    pub signature: Vec<TokenTree>,
    pub name: Ident,
    pub body: Group,
}

/// Opens the invisible groups that `macro_rules!` puts around what it passes on.
fn flatten(tokens: TokenStream) -> Vec<TokenTree> {
    let open = |token| match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::None => flatten(group.stream()),
        token => vec![token],
    };
    tokens.into_iter().flat_map(open).collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

/// The attributes that start with these signs, and the tokens after them.
pub fn split_attributes(tokens: TokenStream, signs: &[&str]) -> (Vec<Group>, Vec<TokenTree>) {
    let (mut attributes, tokens) = (Vec::new(), Vec::from_iter(tokens));
    let mut rest = &tokens[..];
    while let Some(TokenTree::Group(group)) = rest.get(signs.len()) {
        if !rest.iter().zip(signs).all(|(token, sign)| is(token, sign)) {
            break;
        }
        attributes.push(group.clone());
        rest = &rest[signs.len() + 1..];
    }
    (attributes, rest.to_vec())
}

/// Whether the last part of its path is one of these.
pub fn is_one_of(attribute: &Group, names: &[&str]) -> bool {
    let path = flatten(attribute.stream()).into_iter();
    let last = path.take_while(|it| matches!(it, TokenTree::Ident(_)) || is(it, ":")).last();
    last.is_some_and(|last| names.iter().any(|name| is(&last, name)))
}

impl Function {
    pub fn parse(item: TokenStream) -> Option<Self> {
        let (attributes, mut signature) =
            split_attributes(flatten(item).into_iter().collect(), &["#"]);
        let TokenTree::Group(body) = signature.pop()? else { return None };
        let TokenTree::Ident(name) =
            signature.iter().skip_while(|it| !is(it, "fn")).nth(1)?.clone()
        else {
            return None;
        };
        Some(Self { attributes, signature, name, body })
    }

    pub fn keyword(&self, word: &str) -> Option<&TokenTree> {
        self.signature.iter().find(|it| is(it, word))
    }

    /// The arrow and the return type, if a closure can name that. It cannot name an `impl Trait`.
    pub fn output(&self) -> &[TokenTree] {
        let clause = self.signature.split(|it| is(it, "where")).next().unwrap_or_default();
        let arrow = clause.windows(3).position(|it| {
            matches!(it[0], TokenTree::Group(_)) && is(&it[1], "-") && is(&it[2], ">")
        });
        let output = arrow.map_or(&[][..], |at| &clause[at + 1..]);
        if output.iter().any(|it| is(it, "impl")) { &[] } else { output }
    }
}

impl ToTokens for Function {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let (attributes, signature, body) = (&self.attributes, &self.signature, &self.body);
        let sign = quote!(#);
        tokens.extend(quote!(#(#sign #attributes)* #(#signature)* #body));
    }
}
