PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE llama_serve_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT llama_serve_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO llama_serve_version VALUES('0001');
CREATE TABLE api_keys (
	id INTEGER NOT NULL CONSTRAINT pk_api_keys PRIMARY KEY AUTOINCREMENT, 
	name TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	quota BIGINT, 
	used BIGINT NOT NULL, 
	max_requests INTEGER, 
	created_at DATETIME NOT NULL, 
	revoked_at DATETIME
);
INSERT INTO api_keys VALUES(1,'ann','sha256:51758ef6921494b7695e67d9ec91c5eda24426b1467a5410f2e3b19ea9244465',5000000000,42,64,'2026-12-25 11:12:33.836469',NULL);
INSERT INTO api_keys VALUES(2,'bob','sha256:36c76b48bb2ee1d9d37140550e9d7ed7d395cf56f41050dc2a72e5291c0011f0',NULL,0,64,'2026-12-25 11:12:33.892545','2026-12-25 11:12:33.954911');
CREATE TABLE charges (
	id CHAR(32) NOT NULL, 
	key_id INTEGER, 
	started_at DATETIME NOT NULL, 
	model TEXT NOT NULL, 
	route TEXT NOT NULL, 
	prompt_tokens BIGINT NOT NULL, 
	completion_tokens BIGINT NOT NULL, 
	CONSTRAINT pk_charges PRIMARY KEY (id), 
	CONSTRAINT fk_charges_key_id FOREIGN KEY(key_id) REFERENCES api_keys (id)
);
INSERT INTO charges VALUES('1da71c7fd7374920803ea22f1b5a32ab',1,'2026-12-01 09:30:00.000000','chat','/completion',30,12);
INSERT INTO charges VALUES('1d4135cbab3d4a2c906ddcc02e6e6d0e',NULL,'2026-12-01 09:30:00.000000','embed','/v1/embeddings',7,0);
CREATE TABLE dialogs (
	charge_id CHAR(32) NOT NULL, 
	request TEXT NOT NULL, 
	replies TEXT NOT NULL, 
	CONSTRAINT pk_dialogs PRIMARY KEY (charge_id), 
	CONSTRAINT fk_dialogs_charge_id FOREIGN KEY(charge_id) REFERENCES charges (id)
);
INSERT INTO dialogs VALUES('1da71c7fd7374920803ea22f1b5a32ab','{"prompt":"\u00fc\u0000"}','["Hello"]');
CREATE UNIQUE INDEX ix_api_keys_digest ON api_keys (digest);
CREATE UNIQUE INDEX ix_api_keys_name ON api_keys (name) WHERE revoked_at IS NULL;
CREATE INDEX ix_charges_key_id ON charges (key_id);
CREATE INDEX ix_charges_started_at ON charges (started_at);
COMMIT;
