//! The attribute `#[leakhound::test]`. Use it through the `leakhound` crate.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::Parser;
use syn::{Attribute, Error, ItemFn, ReturnType, parse_quote, parse_quote_spanned};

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
    arrange(arguments.into(), item.into()).unwrap_or_else(Error::into_compile_error).into()
}

/// The second half of `test`, which runs once the other attributes have rewritten the function.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn checked(
    _: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    wrap(item.into()).unwrap_or_else(Error::into_compile_error).into()
}

fn is_one_of(attribute: &Attribute, names: &[&str]) -> bool {
    attribute.path().segments.last().is_some_and(|last| names.iter().any(|name| last.ident == name))
}

/// Puts `checked` below the other attributes, and makes the function a test if none of them does.
fn arrange(arguments: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    if !arguments.is_empty() {
        return Err(Error::new_spanned(arguments, "#[leakhound::test] takes no arguments"));
    }
    let mut function: ItemFn = syn::parse2(item).map_err(|error| {
        Error::new(error.span(), "#[leakhound::test] belongs on a test function")
    })?;
    let is_async = function.sig.asyncness.is_some();
    let makes_a_test =
        |attribute| is_one_of(attribute, &RUNNERS) || (is_async && !is_one_of(attribute, &INERT));
    let is_a_test =
        is_async || is_from_test_case(&function) || function.attrs.iter().any(makes_a_test);
    if is_async && !function.attrs.iter().any(makes_a_test) {
        return Err(needs_a_runtime(&function));
    }
    let span = function.sig.ident.span();
    function.attrs.push(parse_quote_spanned!(span=> #[::leakhound::__private::checked]));
    if !is_a_test {
        function.attrs.push(parse_quote!(#[::core::prelude::v1::test]));
    }
    Ok(function.into_token_stream())
}

/// `#[test_case]` above this attribute makes a function for each case, with a `#[test]` that has been
/// expanded by now. The tokens that it has made point back at it, and those of a written function do not.
fn is_from_test_case(function: &ItemFn) -> bool {
    let origin = function.sig.fn_token.span.source_text().unwrap_or_default();
    let makers = Attribute::parse_outer.parse_str(&origin).unwrap_or_default();
    makers.iter().any(|maker| is_one_of(maker, &["test_case", "test_matrix"]))
}

fn needs_a_runtime(function: &ItemFn) -> Error {
    let message =
        "an async test needs a runtime: put #[tokio::test], or the like, below #[leakhound::test]";
    Error::new_spanned(function.sig.asyncness.as_ref(), message)
}

fn wrap(item: TokenStream) -> syn::Result<TokenStream> {
    let function: ItemFn = syn::parse2(item)?;
    if function.sig.asyncness.is_some() {
        return Err(needs_a_runtime(&function));
    }
    let ItemFn { attrs, vis, sig, block, .. } = function;
    // A closure cannot name `impl Trait` as its return type.
    let output = match &sig.output {
        ReturnType::Type(_, returned) if matches!(**returned, syn::Type::ImplTrait(_)) => None,
        output => Some(output),
    };
    // With this span, a failure is reported at the test's name.
    let span = sig.ident.span();
    let call = if attrs.iter().any(|attribute| is_one_of(attribute, &["should_panic"])) {
        quote_spanned!(span=> ::leakhound::__private::check_should_panic(move || #block))
    } else {
        quote_spanned!(span=> ::leakhound::check(move || #output #block))
    };
    Ok(quote!(#(#attrs)* #vis #sig { #call }))
}

#[cfg(test)]
mod tests {
    use quote::quote;

    use super::{arrange, wrap};

    #[test]
    fn misuse_says_what_to_do() {
        let message = |arguments, item| arrange(arguments, item).unwrap_err().to_string();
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
            .to_string(),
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
