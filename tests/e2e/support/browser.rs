//! Headless Chromium with no network, driven through the DevTools protocol on a pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use super::wait_until;

const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --no-first-run --hide-scrollbars \
    --disable-background-networking --disable-component-update --disable-dev-shm-usage";

pub struct Browser {
    chromium: Child,
    replies: BufReader<ChildStdout>,
    _profile: tempfile::TempDir,
    session: Option<Value>,
    calls: u64,
    /// What the page's scripts threw, and each address that it asked for.
    pub errors: Vec<String>,
    pub requests: Vec<String>,
}

impl Browser {
    pub fn open(page: &Path) -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut chromium = Command::new("unshare")
            .args(["--net", "sh", "-c", r#"exec chromium "$@" 3<&0 4>&1 <&- >/dev/null"#, "sh"])
            .args(FLAGS.split(' '))
            // Its sandbox refuses to start as root.
            .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let replies = BufReader::new(chromium.stdout.take().unwrap());
        let (errors, requests) = (Vec::new(), Vec::new());
        let mut browser = Self {
            chromium,
            replies,
            _profile: profile,
            session: None,
            calls: 0,
            errors,
            requests,
        };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.call("Network.enable", json!({}));
        browser.resize(1280, 900);
        browser.call("Page.navigate", json!({"url": format!("file://{}", page.display())}));
        browser.wait_for("location.protocol == 'file:' && document.readyState == 'complete'");
        browser
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": params});
        self.session.iter().for_each(|session| request["sessionId"] = session.clone());
        self.chromium.stdin.as_ref().unwrap().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.replies.read_until(0, &mut bytes).unwrap();
            assert_eq!(bytes.pop(), Some(0), "chromium ended; `cargo xtask test` installs it");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            match message["method"].as_str() {
                Some("Runtime.exceptionThrown") => self.errors.push(message["params"].to_string()),
                Some("Network.requestWillBeSent") => {
                    self.requests.push(message["params"]["request"]["url"].to_string());
                }
                None => {
                    assert_eq!(message["error"], Value::Null, "{method}");
                    return message["result"].take();
                }
                Some(_) => {}
            }
        }
    }

    #[track_caller]
    pub fn evaluate(&mut self, script: &str) -> Value {
        let request = json!({"expression": script, "returnByValue": true, "awaitPromise": true});
        let mut reply = self.call("Runtime.evaluate", request);
        assert_eq!(reply["exceptionDetails"], Value::Null, "{script}\n{:?}", self.errors);
        reply["result"]["value"].take()
    }

    pub fn wait_for(&mut self, condition: &str) {
        wait_until(condition, || self.evaluate(condition) == true, String::new);
    }

    /// The visible text of each element that `selector` finds.
    #[track_caller]
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let script = format!(
            "[...document.querySelectorAll({selector:?})].filter(e => e.checkVisibility())\
             .map(e => e.innerText.replace(/\\s+/g, ' ').trim())"
        );
        serde_json::from_value(self.evaluate(&script)).unwrap()
    }

    #[track_caller]
    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        let middle = self.evaluate(&format!(
            "{{ const e = document.querySelector({selector:?}); e.scrollIntoView({{block: 'center'}});\
             const box = e.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2] }}"
        ));
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": middle[0], "y": middle[1], "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    /// `key` is a character, or a name such as `Enter`.
    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            character if character.len() == 1 => (0, character),
            _ => (0, ""),
        };
        for kind in ["keyDown", "keyUp"] {
            let event =
                json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code});
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    pub fn type_in(&mut self, text: &str) {
        self.call("Input.insertText", json!({"text": text}));
    }

    /// Presses Tab until the focus is on what `selector` finds.
    #[track_caller]
    pub fn tab_to(&mut self, selector: &str) {
        let reached = (0..60).any(|_| {
            self.press("Tab");
            self.evaluate(&format!("document.activeElement.matches({selector:?})")) == true
        });
        assert!(reached, "Tab does not reach {selector}");
    }

    pub fn prefer(&mut self, scheme: &str) {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.call("Emulation.setEmulatedMedia", features);
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", size);
    }

    /// With `RANKSNOOP_TEST_KEEP` naming a folder, saves the whole page there in light and dark.
    pub fn photograph(&mut self, name: &str) {
        let Some(folder) = std::env::var_os("RANKSNOOP_TEST_KEEP") else { return };
        std::fs::create_dir_all(&folder).unwrap();
        for scheme in ["dark", "light"] {
            self.prefer(scheme);
            self.evaluate("scrollTo(0, 0), new Promise(requestAnimationFrame)");
            let shot = self.call("Page.captureScreenshot", json!({"captureBeyondViewport": true}));
            let file =
                std::fs::File::create(Path::new(&folder).join(format!("{name}-{scheme}.png")));
            let mut decoder = Command::new("base64")
                .arg("-d")
                .stdin(Stdio::piped())
                .stdout(file.unwrap())
                .spawn()
                .unwrap();
            decoder
                .stdin
                .take()
                .unwrap()
                .write_all(shot["data"].as_str().unwrap().as_bytes())
                .unwrap();
            assert!(decoder.wait().unwrap().success());
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It shuts down, with its helpers, when its pipe closes.
        drop(self.chromium.stdin.take());
        let _ = self.chromium.wait();
    }
}
