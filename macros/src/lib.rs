//! The attribute `#[leakhound::test]`. Use it through the `leakhound` crate.

mod function;

use function::{Function, is_one_of, split_attributes};
use proc_macro2::{Delimiter, Group, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};

/// Other crates' attributes that make a function a test.
const RUNNERS: [&str; 6] = ["test", "rstest", "test_case", "test_matrix", "quickcheck", "proptest"];
/// These leave the function as it is.
const INERT: [&str; 10] = [
    "doc",
    "cfg",
    "ignore",
    "should_panic",
    "allow",
    "expect",
    "warn",
    "deny",
    "inline",
    "track_caller",
];

// Its documentation is where `leakhound` exports it.
#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn test(
    arguments: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    arrange(arguments.into(), item.into()).unwrap_or_else(compile_error).into()
}

/// The second half of `test`, which runs once the other attributes have rewritten the function.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn checked(
    _: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    wrap(item.into()).unwrap_or_else(compile_error).into()
}

/// Where the attribute is misused, and how.
type Error = (Span, &'static str);

fn compile_error((span, message): Error) -> TokenStream {
    quote_spanned!(span=> ::core::compile_error! { #message })
}

fn parse(item: TokenStream) -> Result<Function, Error> {
    Function::parse(item)
        .ok_or((Span::call_site(), "#[leakhound::test] belongs on a test function"))
}

fn group(delimiter: Delimiter, span: Span, tokens: TokenStream) -> Group {
    let mut group = Group::new(delimiter, tokens);
    group.set_span(span);
    group
}

/// Puts `checked` below the other attributes, and makes the function a test if none of them does.
fn arrange(arguments: TokenStream, item: TokenStream) -> Result<TokenStream, Error> {
    if let Some(first) = arguments.into_iter().next() {
        return Err((first.span(), "#[leakhound::test] takes no arguments"));
    }
    let mut function = parse(item)?;
    let is_async = function.keyword("async").is_some();
    let makes_a_test =
        |attribute| is_one_of(attribute, &RUNNERS) || (is_async && !is_one_of(attribute, &INERT));
    let is_a_test = function.attributes.iter().any(makes_a_test);
    if !is_a_test {
        refuse_async(&function)?;
    }
    let span = function.name.span();
    let mut added = vec![quote_spanned!(span=> ::leakhound::__private::checked)];
    added.extend(
        (!is_a_test && !is_from_test_case(&function)).then(|| quote!(::core::prelude::v1::test)),
    );
    function.attributes.extend(added.into_iter().map(|it| group(Delimiter::Bracket, span, it)));
    Ok(function.into_token_stream())
}

/// `#[test_case]` above this attribute makes a function for each case, with a `#[test]` that has been
/// expanded by now. The tokens that it has made point back at it, and those of a written function do not.
fn is_from_test_case(function: &Function) -> bool {
    let origin = function
        .keyword("fn")
        .and_then(|it| it.span().source_text())
        .filter(|it| it.starts_with('#'));
    let (makers, _) =
        split_attributes(origin.and_then(|it| it.parse().ok()).unwrap_or_default(), &["#"]);
    makers.iter().any(|maker| is_one_of(maker, &["test_case", "test_matrix"]))
}

fn refuse_async(function: &Function) -> Result<(), Error> {
    let message =
        "an async test needs a runtime: put #[tokio::test], or the like, below #[leakhound::test]";
    function.keyword("async").map_or(Ok(()), |it| Err((it.span(), message)))
}

fn wrap(item: TokenStream) -> Result<TokenStream, Error> {
    let mut function = parse(item)?;
    refuse_async(&function)?;
    // A closure's body cannot have inner attributes, so they move out to the function.
    let (inner, statements) = split_attributes(function.body.stream(), &["#", "!"]);
    function.attributes.extend(inner);
    let block = group(Delimiter::Brace, function.body.span(), statements.into_iter().collect());
    // With this span, a failure is reported at the test's name.
    let (span, output) = (function.name.span(), function.output());
    let call = if function.attributes.iter().any(|it| is_one_of(it, &["should_panic"])) {
        quote_spanned!(span=> ::leakhound::__private::check_should_panic(move || #block))
    } else {
        quote_spanned!(span=> ::leakhound::check(move || #(#output)* #block))
    };
    function.body = Group::new(Delimiter::Brace, call);
    Ok(function.into_token_stream())
}

#[cfg(test)]
mod tests {
    use quote::quote;

    use super::{arrange, wrap};

    #[test]
    fn misuse_says_what_to_do() {
        let message = |arguments, item| arrange(arguments, item).unwrap_err().1;
        let needs_a_runtime = "an async test needs a runtime: put #[tokio::test], or the like, below #[leakhound::test]";
        assert_eq!(
            message(
                quote!(),
                quote!(
                    #[ignore]
                    async fn f() {}
                )
            ),
            needs_a_runtime
        );
        assert_eq!(
            wrap(quote!(
                async fn f() {}
            ))
            .unwrap_err()
            .1,
            needs_a_runtime
        );
        assert_eq!(
            message(
                quote!(strict),
                quote!(
                    fn f() {}
                )
            ),
            "#[leakhound::test] takes no arguments"
        );
        assert_eq!(
            message(
                quote!(),
                quote!(
                    mod m {}
                )
            ),
            "#[leakhound::test] belongs on a test function"
        );
    }
}
