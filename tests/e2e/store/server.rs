//! A real server on loopback.

use std::process::Stdio;

use redis::FromRedisValue;
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::{Child, Command};

use crate::support::*;

pub const PASSWORD: &str = "st0re-5ecret";

/// `redis-server`, or the program that `STORE_SERVER` names. It is killed on drop.
pub struct RedisServer {
    pub port: u16,
    /// The working directory, which holds `cert.pem` if the server uses TLS.
    pub directory: TempDir,
    pub password: &'static str,
    arguments: Vec<String>,
    child: Option<Child>,
    /// Keep other tests from taking the ports while the server is down.
    reserved_sockets: Vec<TcpSocket>,
}

impl RedisServer {
    /// Creates a server that is not running yet.
    pub fn new(password: &'static str) -> Self {
        let mut server = Self {
            port: 0,
            directory: tempfile::tempdir().unwrap(),
            password,
            arguments: Vec::new(),
            child: None,
            reserved_sockets: Vec::new(),
        };
        server.port = server.reserve_port();
        server.write_config("");
        server
    }

    pub async fn start() -> Self {
        let mut server = Self::new(PASSWORD);
        server.launch().await;
        server
    }

    /// Starts a server that accepts only TLS, with a self-signed certificate.
    pub async fn start_with_tls() -> Self {
        let mut server = Self::new(PASSWORD);
        let key = rcgen::KeyPair::generate().unwrap();
        let parameters = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
        let certificate = parameters.self_signed(&key).unwrap();
        std::fs::write(server.directory.path().join("key.pem"), key.serialize_pem()).unwrap();
        std::fs::write(server.directory.path().join("cert.pem"), certificate.pem()).unwrap();
        server.add_arguments(&format!("--port 0 --tls-port {}", server.port));
        server.add_arguments("--tls-cert-file cert.pem --tls-key-file key.pem");
        server.add_arguments("--tls-auth-clients no");
        server.launch().await;
        server
    }

    /// Replaces the config file with the usual settings and `extra_lines`.
    pub fn write_config(&self, extra_lines: &str) {
        let Self { port, password, .. } = self;
        let config =
            format!("bind 127.0.0.1\nport {port}\nrequirepass '{password}'\n{extra_lines}");
        std::fs::write(self.directory.path().join("redis.conf"), config).unwrap();
    }

    /// Adds space-separated command-line arguments for the next launch.
    pub fn add_arguments(&mut self, arguments: &str) {
        self.arguments.extend(arguments.split(' ').map(String::from));
    }

    /// Returns a port on which the server can listen.
    pub fn reserve_port(&mut self) -> u16 {
        let socket = reserve_listen_port();
        let port = socket.local_addr().unwrap().port();
        self.reserved_sockets.push(socket);
        port
    }

    /// Starts the process. It is empty, since a killed server saves nothing.
    pub async fn launch(&mut self) {
        let program = std::env::var("STORE_SERVER").unwrap_or_else(|_| "redis-server".into());
        let mut command = Command::new(program);
        command.arg("redis.conf").args(&self.arguments).current_dir(&self.directory);
        self.child = Some(command.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap());
        let address = ("127.0.0.1", self.port);
        wait_until("the store listens", async || TcpStream::connect(address).await.is_ok()).await;
    }

    pub async fn kill(&mut self) {
        self.child.take().unwrap().kill().await.unwrap();
    }

    /// Sends a signal such as `STOP`.
    pub async fn send_signal(&self, name: &str) {
        send_signal(self.child.as_ref().unwrap(), name).await;
    }

    pub fn get_url(&self) -> String {
        format!("redis://:{}@127.0.0.1:{}", self.password, self.port)
    }

    /// Runs a command whose words are separated by spaces.
    pub async fn query<T: FromRedisValue>(&self, command: &str) -> T {
        self.run_command(&parse_command(command)).await
    }

    pub async fn run_command<T: FromRedisValue>(&self, command: &redis::Cmd) -> T {
        self.try_command(command).await.unwrap()
    }

    async fn try_command<T: FromRedisValue>(&self, command: &redis::Cmd) -> redis::RedisResult<T> {
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
        let client = redis::Client::open(self.get_url()).unwrap();
        let connection = client.get_multiplexed_async_connection_with_config(&config).await;
        with_timeout(command.query_async(&mut connection?)).await
    }

    /// Waits until the response to `command` contains `expected`. A failed query is repeated,
    /// because Sentinel closes all connections of a replica that it promotes.
    pub async fn wait_for_response(&self, command: &str, expected: &str) {
        wait_until(expected, async || {
            let result = self.try_command::<redis::Value>(&parse_command(command)).await;
            result.is_ok_and(|response| format!("{response:?}").contains(expected))
        })
        .await;
    }

    /// Returns the keys of the accounts' entries.
    pub async fn list_entry_keys(&self) -> Vec<String> {
        self.query("KEYS paceline:2:*}").await
    }

    /// Waits until exactly one account has an entry, and returns its key.
    pub async fn wait_for_entry(&self) -> String {
        wait_until("the store has an entry", async || self.list_entry_keys().await.len() == 1)
            .await;
        self.list_entry_keys().await.remove(0)
    }
}

fn parse_command(text: &str) -> redis::Cmd {
    let mut command = redis::Cmd::new();
    command.arg(Vec::from_iter(text.split(' ')));
    command
}
