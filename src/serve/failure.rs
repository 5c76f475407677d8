//! Errors, in OpenAI's shape and in Anthropic's.

use crate::engine::EngineError;
use crate::openai::FieldError;
use crate::text::PromptError;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Json, Response};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Failure>;

const TOO_LONG: &str = "context_length_exceeded";

#[derive(Clone)]
pub struct Failure {
    status: StatusCode,
    pub message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
    }

    /// A 400 that is the fault of one field.
    pub fn of_field(param: &str, problem: impl std::fmt::Display) -> Self {
        let failure = Self::new(StatusCode::BAD_REQUEST, format!("{param}: {problem}"));
        Self { param: Some(param.into()), ..failure }
    }

    /// The same for a prompt. Clients shorten a conversation when they see the code for one that is too long.
    pub fn of_prompt(param: &str, error: PromptError) -> Self {
        let code = matches!(error, PromptError::TooLong { .. }).then_some(TOO_LONG);
        let param = if matches!(error, PromptError::Tools(_)) { "tools" } else { param };
        Self { code, ..Self::of_field(param, error) }
    }

    pub fn busy(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{cause}. Try again shortly"))
            .code("rate_limit_exceeded")
    }

    pub fn too_long(self) -> Self {
        self.code(TOO_LONG)
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // Its clients look for these words, to shorten a conversation.
        let lead = if self.code == Some(TOO_LONG) { "prompt is too long: " } else { "" };
        json!({ "type": "error", "error": { "type": kind, "message": format!("{lead}{}", self.message) } })
    }

    /// For a log. The message may quote a prompt, and so is left out, as is all of a field's name that isn't plain.
    pub fn summary(&self) -> String {
        let is_plain = |c: &char| c.is_ascii_alphanumeric() || "_.[]".contains(*c);
        let field = self
            .param
            .iter()
            .map(|param| String::from_iter(param.chars().take_while(is_plain).take(80)));
        Vec::from_iter(
            [self.status.to_string()].into_iter().chain(self.code.map(String::from)).chain(field),
        )
        .join(", ")
    }
}

impl From<FieldError> for Failure {
    fn from(FieldError { field, problem, is_unsupported }: FieldError) -> Self {
        Self {
            code: is_unsupported.then_some("unsupported_parameter"),
            ..Self::of_field(&field, problem)
        }
    }
}

impl From<EngineError> for Failure {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Invalid(_) => Self::new(StatusCode::BAD_REQUEST, error),
            EngineError::TooLong { .. } | EngineError::OutOfBlocks { .. } => {
                Self::new(StatusCode::BAD_REQUEST, format!("the request is too long: {error}"))
                    .too_long()
            }
            EngineError::Stopped(_) | EngineError::OutOfMemory => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
            }
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let headers: &[_] = match self.status {
            // Whoever is turned away must not keep a connection that `/health` may need.
            StatusCode::TOO_MANY_REQUESTS => {
                &[(header::RETRY_AFTER, "1"), (header::CONNECTION, "close")]
            }
            StatusCode::UNAUTHORIZED => &[(header::WWW_AUTHENTICATE, "Bearer")],
            _ => &[],
        };
        for (name, value) in headers {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response.extensions_mut().insert(self);
        response
    }
}
