//! Errors, in OpenAI's shape.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Json, Response};
use candle_fused::engine::EngineError;
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Failure {
    status: StatusCode,
    message: String,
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
}

impl From<EngineError> for Failure {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Invalid(_) => Self::new(StatusCode::BAD_REQUEST, error),
            EngineError::TooLong { .. } | EngineError::OutOfBlocks { .. } => {
                Self::new(StatusCode::BAD_REQUEST, format!("the request is too long: {error}"))
                    .code("context_length_exceeded")
            }
            EngineError::Stopped(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
