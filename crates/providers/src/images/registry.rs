//! One repository of an OCI registry, and signing in to it with what `docker login` stored.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, RANGE, WWW_AUTHENTICATE};
use hyper::{Request, Response, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sandmount_spec::{Error, ErrorKind, Reach, Result};
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};

use super::blocking;
use super::oci::MANIFEST_TYPES;
use super::reference::{DOCKER_HUB, Reference, is_loopback, login_server};
use super::transport::{Transport, document};

type Login = Result<DockerCredential, CredentialRetrievalError>;

pub(super) struct Registry {
    transport: Transport,
    name: String,
    repository: String,
    url: String,
    /// Looked up only if the registry asks, since a credential helper may prompt.
    login: OnceCell<Login>,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Registry {
    pub(super) async fn new(reference: &Reference, reach: Reach) -> Result<Self> {
        let Reference { registry: name, repository, .. } = reference.clone();
        let local = is_loopback(&name);
        let server = if name == DOCKER_HUB { "registry-1.docker.io" } else { &name };
        let anonymous =
            (reach != Reach::Anywhere).then_some(Err(CredentialRetrievalError::NoCredentialConfigured));
        Ok(Self {
            transport: blocking(move || Transport::new(local, reach)).await?,
            url: format!("{}://{server}/v2/{repository}", if local { "http" } else { "https" }),
            name,
            repository,
            login: OnceCell::new_with(anonymous),
            authorization: Mutex::default(),
        })
    }

    /// Asks for a path of the repository, from byte `start` on. The server may send it whole anyway.
    pub(super) async fn get(&self, path: &str, start: u64) -> Result<Response<Incoming>> {
        let send = async |authorization: Option<HeaderValue>| {
            let mut request = Request::get(format!("{}/{path}", self.url)).header(ACCEPT, MANIFEST_TYPES);
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            if let Some(authorization) = authorization {
                request = request.header(AUTHORIZATION, authorization);
            }
            self.transport.send(request.body(Full::default()).map_err(malformed)?).await
        };
        let used = self.authorization.lock().await.clone();
        let mut reply = send(used.clone()).await?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            let mut current = self.authorization.lock().await;
            // Tokens expire, and another download may have renewed this one already.
            if *current == used {
                *current = self.sign_in(reply.headers().get(WWW_AUTHENTICATE).cloned()).await?;
            }
            let renewed = current.clone();
            drop(current);
            reply = send(renewed).await?;
        }
        self.accept(reply).await
    }

    async fn sign_in(&self, challenge: Option<HeaderValue>) -> Result<Option<HeaderValue>> {
        let server = login_server(&self.name);
        let look_up = || blocking(move || Ok(docker_credential::get_credential(&server)));
        let login = self.login.get_or_try_init(look_up).await?;
        let basic = match login {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                Some(secret(format!("Basic {}", STANDARD.encode(format!("{user}:{password}"))))?)
            }
            _ => None,
        };
        let Some((realm, service)) = challenge.as_ref().and_then(token_service) else { return Ok(basic) };
        let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        let scope = format!("repository:{}:pull", self.repository);
        let query = format!("service={}&scope={}", encode(&service), encode(&scope));
        let request = if let Ok(DockerCredential::IdentityToken(token)) = login {
            let form = format!(
                "grant_type=refresh_token&client_id=sandmount&{query}&refresh_token={}",
                encode(token)
            );
            let request = Request::post(realm).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
            request.body(Full::new(Bytes::from(form)))
        } else {
            let request =
                Request::get(format!("{realm}{}{query}", if realm.contains('?') { '&' } else { '?' }));
            let request =
                basic.into_iter().fold(request, |request, basic| request.header(AUTHORIZATION, basic));
            request.body(Full::default())
        };
        let reply = self.accept(self.transport.send(request.map_err(malformed)?).await?).await?;
        let grant: Value = serde_json::from_slice(&document(reply.into_body()).await?).unwrap_or_default();
        let token =
            ["token", "access_token"].iter().find_map(|key| grant[key].as_str().filter(|it| !it.is_empty()));
        let token = token.ok_or_else(|| Error::new(ErrorKind::Unauthorized, "the registry gave no token"))?;
        secret(format!("Bearer {token}")).map(Some)
    }

    /// Turns a reply other than a success into an error.
    async fn accept(&self, reply: Response<Incoming>) -> Result<Response<Incoming>> {
        let (status, name) = (reply.status(), &self.name);
        if status.is_success() {
            return Ok(reply);
        }
        let body = document(reply.into_body()).await.unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let said =
            body["errors"][0]["message"].as_str().map(|said| format!(": {said:.300}")).unwrap_or_default();
        let error = |kind| Error::new(kind, format!("{name} answered {status}{said}"));
        Err(match status.as_u16() {
            401 | 403 => error(ErrorKind::Unauthorized).with_hint(match self.login.get() {
                _ if self.transport.is_confined() => {
                    "check the image's name; if it is private, whoever runs the server must pull it".into()
                }
                Some(Ok(_)) => format!("check the image's name, and that your login to {name} may read it"),
                Some(Err(CredentialRetrievalError::HelperCommunicationError)) => {
                    "the credential helper that Docker's config.json names did not run".into()
                }
                _ => format!("check the image's name; if it is private, run `docker login {name}`"),
            }),
            404 => error(ErrorKind::NotFound).with_hint("check the image's name and tag"),
            408 | 429 | 500.. => error(ErrorKind::Unavailable),
            _ => error(ErrorKind::Invalid),
        })
    }
}

/// The realm and service of a `Bearer` challenge.
fn token_service(header: &HeaderValue) -> Option<(String, String)> {
    let challenges = http_auth::parse_challenges(header.to_str().ok()?).ok()?;
    let bearer = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
    let value =
        |key| bearer.params.iter().find(|it| it.0.eq_ignore_ascii_case(key)).map(|it| it.1.to_unescaped());
    Some((value("realm")?, value("service").unwrap_or_default()))
}

fn secret(text: String) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(text).map_err(|error| malformed(error.into()))?;
    value.set_sensitive(true);
    Ok(value)
}

fn malformed(error: hyper::http::Error) -> Error {
    Error::invalid("cannot form a request to the registry").with_cause(error)
}
