SELECT pg_catalog.set_config('search_path', '', false);
CREATE TABLE public.api_keys (
    id integer NOT NULL,
    name text NOT NULL,
    digest text NOT NULL,
    quota bigint,
    used bigint NOT NULL,
    max_requests integer,
    created_at timestamp with time zone NOT NULL,
    revoked_at timestamp with time zone
);
CREATE SEQUENCE public.api_keys_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.api_keys_id_seq OWNED BY public.api_keys.id;
CREATE TABLE public.charges (
    id uuid NOT NULL,
    key_id integer,
    started_at timestamp with time zone NOT NULL,
    model text NOT NULL,
    route text NOT NULL,
    prompt_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL
);
CREATE TABLE public.dialogs (
    charge_id uuid NOT NULL,
    request text NOT NULL,
    replies text NOT NULL
);
CREATE TABLE public.llama_serve_version (
    version_num character varying(32) NOT NULL
);
ALTER TABLE ONLY public.api_keys ALTER COLUMN id SET DEFAULT nextval('public.api_keys_id_seq'::regclass);
INSERT INTO public.api_keys VALUES (2, 'bob', 'sha256:36c76b48bb2ee1d9d37140550e9d7ed7d395cf56f41050dc2a72e5291c0011f0', NULL, 0, 64, '2026-12-25 20:12:38.372689+09', '2026-12-25 20:12:38.476359+09');
INSERT INTO public.api_keys VALUES (1, 'ann', 'sha256:51758ef6921494b7695e67d9ec91c5eda24426b1467a5410f2e3b19ea9244465', 5000000000, 42, 64, '2026-12-25 20:12:38.257738+09', NULL);
INSERT INTO public.charges VALUES ('964c2c89-a0f5-4a2a-bc28-af8502593873', 1, '2026-12-01 18:30:00+09', 'chat', '/completion', 30, 12);
INSERT INTO public.charges VALUES ('6d240c8f-b76f-4e5e-bd29-560b6b1990ee', NULL, '2026-12-01 18:30:00+09', 'embed', '/v1/embeddings', 7, 0);
INSERT INTO public.dialogs VALUES ('964c2c89-a0f5-4a2a-bc28-af8502593873', '{"prompt":"\u00fc\u0000"}', '["Hello"]');
INSERT INTO public.llama_serve_version VALUES ('0001');
SELECT pg_catalog.setval('public.api_keys_id_seq', 2, true);
ALTER TABLE ONLY public.llama_serve_version
    ADD CONSTRAINT llama_serve_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT pk_api_keys PRIMARY KEY (id);
ALTER TABLE ONLY public.charges
    ADD CONSTRAINT pk_charges PRIMARY KEY (id);
ALTER TABLE ONLY public.dialogs
    ADD CONSTRAINT pk_dialogs PRIMARY KEY (charge_id);
CREATE UNIQUE INDEX ix_api_keys_digest ON public.api_keys USING btree (digest);
CREATE UNIQUE INDEX ix_api_keys_name ON public.api_keys USING btree (name) WHERE (revoked_at IS NULL);
CREATE INDEX ix_charges_key_id ON public.charges USING btree (key_id);
CREATE INDEX ix_charges_started_at ON public.charges USING btree (started_at);
ALTER TABLE ONLY public.charges
    ADD CONSTRAINT fk_charges_key_id FOREIGN KEY (key_id) REFERENCES public.api_keys(id);
ALTER TABLE ONLY public.dialogs
    ADD CONSTRAINT fk_dialogs_charge_id FOREIGN KEY (charge_id) REFERENCES public.charges(id);
