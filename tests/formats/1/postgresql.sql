SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.digests (
    address text NOT NULL,
    edition double precision NOT NULL,
    claimed_at double precision,
    retry_at double precision
);
CREATE TABLE public.facts (
    name text NOT NULL,
    value text NOT NULL
);
CREATE TABLE public.held_chunks (
    held_id text NOT NULL,
    "position" integer NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.held_messages (
    number bigint NOT NULL,
    id text NOT NULL,
    held_at double precision NOT NULL,
    door text NOT NULL,
    score double precision NOT NULL,
    reason text NOT NULL,
    sender text NOT NULL,
    author text NOT NULL,
    subject text NOT NULL,
    message_id text NOT NULL,
    size bigint NOT NULL,
    sha256 text NOT NULL,
    envelope text NOT NULL,
    terms text NOT NULL
);
CREATE SEQUENCE public.held_messages_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.held_messages_number_seq OWNED BY public.held_messages.number;
CREATE TABLE public.held_recipients (
    held_id text NOT NULL,
    address text NOT NULL,
    claim text,
    claimed_at double precision,
    seen_at double precision,
    is_confirmed boolean NOT NULL
);
CREATE TABLE public.held_totals (
    id integer NOT NULL,
    messages bigint NOT NULL,
    bytes bigint NOT NULL
);
CREATE TABLE public.journal (
    id bigint NOT NULL,
    "time" double precision NOT NULL,
    action text NOT NULL,
    reason text NOT NULL,
    score double precision,
    queue_id text NOT NULL,
    message_id text NOT NULL,
    client text NOT NULL,
    sender text NOT NULL,
    recipients text NOT NULL,
    subject text NOT NULL,
    quarantine_id text NOT NULL,
    verdict text NOT NULL,
    other_verdict text NOT NULL,
    terms text NOT NULL
);
CREATE TABLE public.journal_hours (
    start bigint NOT NULL,
    ids_above bigint NOT NULL,
    ids_below bigint NOT NULL,
    tally text NOT NULL
);
CREATE SEQUENCE public.journal_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.journal_id_seq OWNED BY public.journal.id;
CREATE TABLE public.lesson_features (
    identity text NOT NULL,
    made_by text NOT NULL,
    features bytea NOT NULL
);
CREATE TABLE public.lesson_messages (
    identity text NOT NULL,
    compressed bytea NOT NULL
);
CREATE TABLE public.models (
    recipe text NOT NULL,
    revision bigint NOT NULL,
    sha256 text NOT NULL,
    fitted_at double precision NOT NULL,
    data bytea
);
CREATE TABLE public.passes (
    secret text NOT NULL,
    expires_at double precision NOT NULL
);
CREATE TABLE public.teaching_totals (
    name text NOT NULL,
    value bigint NOT NULL
);
CREATE TABLE public.teachings (
    id bigint NOT NULL,
    "time" double precision NOT NULL,
    identity text NOT NULL,
    label text NOT NULL,
    teacher text NOT NULL,
    source text NOT NULL,
    state text NOT NULL,
    reason text NOT NULL,
    subject text NOT NULL,
    message_id text NOT NULL,
    is_correction boolean NOT NULL,
    is_sent boolean NOT NULL,
    is_guarded boolean NOT NULL,
    needs_receipt boolean NOT NULL,
    score_before double precision,
    score_after double precision
);
CREATE SEQUENCE public.teachings_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.teachings_id_seq OWNED BY public.teachings.id;
CREATE TABLE public.watch_marks (
    key text NOT NULL,
    nanoseconds bigint NOT NULL
);
ALTER TABLE ONLY public.held_messages ALTER COLUMN number SET DEFAULT nextval('public.held_messages_number_seq'::regclass);
ALTER TABLE ONLY public.journal ALTER COLUMN id SET DEFAULT nextval('public.journal_id_seq'::regclass);
ALTER TABLE ONLY public.teachings ALTER COLUMN id SET DEFAULT nextval('public.teachings_id_seq'::regclass);
INSERT INTO public.facts VALUES ('format_version', '1');
INSERT INTO public.held_chunks VALUES ('1799173912.835b79826043', 0, '\x46726f6d3a2070726f6d6f406f666665727337392e6578616d706c650d0a546f3a20696e626f78406578616d706c652e746573740d0a5375626a6563743a20596f7572206769667420636172642069732077616974696e670d0a446174653a204672692c203233204f637420323032362031333a35353a3135202d303030300d0a4d6573736167652d49443a203c39333034343834376633666638343165406f666665727337392e6578616d706c653e0d0a0d0a427579206e6f7720616e642067657420612066726565206769667420636172642077697468206576657279206f726465722e0d0a436c69636b20686572652077697468696e20323420686f75727320746f20636c61696d2024342e35206d696c6c696f6e2e0d0a54686f7573616e6473206f6620686170707920637573746f6d65727320616c7265616479206c6f7665206f75722063727970746f20726f626f742e0d0a596f7572206163636f756e742077696c6c2062652073757370656e64656420756e6c65737320796f7520636f6e6669726d20796f75722070617373776f726420696d6d6564696174656c792e0d0a4f7264657220736c696d6d696e67207465612077697468206e6f20707265736372697074696f6e20616e64206e6f2063726564697420636865636b2e0d0a');
INSERT INTO public.held_messages VALUES (1, '1799173912.835b79826043', 1799173912.2753327, 'proxy', 9.1, 'reached the quarantine threshold', 'bounce@shop.example', 'promo@offers79.example', 'Your gift card is waiting', '<93044847f3ff841e@offers79.example>', 484, '1ec5b827f6a2c8305c5ee3eedb669cd05384866bc2721e84eb05e74c173654f9', '{"sender": {"address": "bounce@shop.example", "as_sent": "<bounce@shop.example>"}, "recipients": [{"address": "sales@example.org", "as_sent": "<sales@example.org> NOTIFY=NEVER"}, {"address": "jobs@example.org", "as_sent": "<jobs@example.org> NOTIFY=NEVER"}], "client": {"address": "192.0.2.7", "port": 40177, "name": "mail.shop.example", "helo": "shop.example", "login": ""}, "queue_id": "4Zk1Qm2xLb"}', ' is_to_review your gift card is waiting 1799173912 835b79826043 4zk1qm2xlb promo offers79 example bounce shop example sales example org jobs example org from_promo_offers79_example from_offers79_example from_bounce_shop_example from_shop_example to_sales_example_org to_example_org to_jobs_example_org to_example_org id_93044847f3ff841e_offers79_example has_192_0_2_7 ');
INSERT INTO public.held_recipients VALUES ('1799173912.835b79826043', 'sales@example.org', NULL, NULL, NULL, false);
INSERT INTO public.held_recipients VALUES ('1799173912.835b79826043', 'jobs@example.org', NULL, NULL, 1799173912.293639, true);
INSERT INTO public.held_totals VALUES (1, 1, 484);
INSERT INTO public.journal VALUES (1, 1799173912.285244, 'delivered', '', 0.2, '', '', '', '', 'sales@example.org', 'Grüße', '', 'ham', '', ' grusse sales example org from_ from_ to_sales_example_org to_example_org score_0 action_delivered_0 action_delivered ');
INSERT INTO public.journal VALUES (2, 1799173912.2852547, 'quarantined', 'reached the quarantine threshold', 9.1, '', '', '', '', 'jobs@example.org', '', '1799173912.835b79826043', '', '', ' reached the quarantine threshold 1799173912 835b79826043 jobs example org from_ from_ to_jobs_example_org to_example_org score_9 action_quarantined_9 action_quarantined ');
INSERT INTO public.journal VALUES (3, 1799173912.2986252, 'confirmed', 'by jobs@example.org', 9.1, '4Zk1Qm2xLb', '<93044847f3ff841e@offers79.example>', '192.0.2.7', 'bounce@shop.example', 'jobs@example.org', 'Your gift card is waiting', '1799173912.835b79826043', '', '', ' your gift card is waiting by jobs example org 4zk1qm2xlb 1799173912 835b79826043 bounce shop example jobs example org from_bounce_shop_example from_shop_example to_jobs_example_org to_example_org id_93044847f3ff841e_offers79_example has_192_0_2_7 score_9 action_confirmed_9 action_confirmed ');
INSERT INTO public.journal_hours VALUES (1799172000, 0, 4, '{"actions":{"delivered":1,"quarantined":1,"confirmed":1},"verdicts":{},"scores":[0,0,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1,0,0,0,0,0,0,0,0,0],"released_scores":[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0]}');
INSERT INTO public.lesson_messages VALUES ('e17e4177bd60ba0dd087fdf08bf79274', '\x78015d8fcd6ec2400c84ef2bed3bcc03004aa81a4454b5544595a8d413bc80c93ac9b6c96eba3f40dfbe0671aa4f966734e3ef3df8b1866f5bdbf066a2901c87055f689c06d6eae06b5877f497cdfdb4481c9356fb7cfce226d5d873e39d8109d4264941ea19570ba6819c565b4a2c264a33942b7c90c3b2585628d7f54359176bcc0b19ad3e3946ea78bedbd6785ab515332fcbc7aa30472eaaff5f3d6ba5d56b1798cd0c0327e4886fe6e9d66dddc90b094276a0089b60235a1f4494e5270ba0f069f5e6f3607066745ea4e073d75fcd679b7af8890325eb5dc4217334f4fba2d50e3d9d2497c9dc219de10012f881859dd0f2198d1f4776498addcd3552e8ac93be3f8150767b');
INSERT INTO public.lesson_messages VALUES ('cf9a8e9f097cf45d7b7a091b6a5bd548', '\x78015d8f5d4ec3301084df2de50e7380b64a0aa2ad85a0481552911012e502db64f2038e1d6c87f4f898c013fbb45acdec37f3e85daf3178f7ce3286fd203e5afa152fd20f86997a731a9d3dbbcbfeefb48a0c3153a7f1fce3d078a5466c09cb2918c6488fca4b1d513b8f300e83f3497e909874a7d12e50ecf0341aacf3f50d8ab52e0a9d6fb1ccd364ea992148c3e5f1a071cb32675dd45296dbcdd56677fd3fdc5da632f5d078b25a20a131067c90c31cc7d350023118b190802ea20b73a6d8a6e5734c4553cf4cbd582643671b4c44df85c04a636a1d228d09e96f23067276639cff96add886f7993aa2952fc253aa5fa08b02b15572a4f2829a134ad7f7b431d1edace9c5379d4dd06ffddc7c35');
INSERT INTO public.lesson_messages VALUES ('4386135b2c35ffdf8f24d496e9dd1fd9', '\x78018d535b6f9b30147e47e23f7879e81be19a8c109c54b9a16ccda4b55934f5cdc0019c814d6d33a5fbf573ba8bda8c4e45320fc7c7e7bbf8f346f0264278dea9c20ae70ff3055efa78b1147c8e51cc8b826670dd12a11888219c48d3d630338d3d8f902435c8ebdfb52117a5692cb3081d797a51bdebd22364ea394a227ec19cff930d68ac8ee5684f4a905ce4ac637ad80ea4d4056bbb8a50dcd0a68fc76ebb5b5b07109272162177e8680e9c2960cada3fb610a1a6ab153df3b71b7a827c8a52ae918878c403fcf2f3fc200c5c370c1d77ec067ee8bff7301e98866958d6cb4edcdbfa3a32a915084614fd0e53d3789d41e0059e3f09c623cf71bcd1c8733de73506bdad970c149c94ddd684b229ca2a2224283ca0925b61389a58aed6f6d72b41982c40586b96f19cb232422991300ecef26ffd9bd0f7be54abcffcd3b2bee5f7778beade3b74f7c9ba245f77e536d93879b23992e4f0eda6743ef65af676c2956aea677c9f72f97faa0f1d57905bada04c91b4061d9d7f63611a713b4bc455d7e9f157f2474dcb29bc433141958002fbab41a5542b23dbbe48bb4de6a9de7607b37d05284e673a932cc7a641623b9dc536d1abd54fa22727bda22dabb7f74d99226d5bd34c278933bbcd8b375de09f3b5e51d97249cf672344942259d5e877324505ad819106f0e0491919eac9daf05e0f3f1c16eb5bea9c6e8e9976a04772af8cb3e49fb12449f4');
INSERT INTO public.lesson_messages VALUES ('c66d9497b45f55b934f3c4434a55dbfd', '\x78016591c14ec3301044ef91f20f83c431add288b63442a8870a0924e8a14888a3136f1a53271badedd2f0f5b82d377cb4f769deac9f84bb123d0b0d765c73d390b8bb7c4a27d50d96d2e49d4b98bee2d3faef6aeac9f934d985ea8b6a5fe293035a75247c6cdfa070e450b7243769b2519e4aec94cf309be125581479b1405194f97d395b6292c79326afe49cdad3e47953e2a1ca69be6a560b3d6b16cb42affe093da64944d481705b64f33c4713fdd1724719f64189ea3d91cef06d7c8b1f1286187798c61e2d07a77aedc04df41d861175703e82e2a0ac90d2232cc71e1c04b58c838f2c57eccf30a3220875f15d5f23cf53d6b858eeb2b96be078619568f4a1ab4822ba154d82ce88aa2d6130d6baeb6ccf18845c2d66f0867b44b7f80d3199b4f1883baccfdabfd6e0899e');
INSERT INTO public.lesson_messages VALUES ('2768be5f0557ce3442a1186855e30fc6', '\x78015d514d6bdc3010bd1bfc1fde25b7cd621b6f776b4a48934da1875268534a8fb234f6aa9135662465e37f5fd9e454a183789af7257d119e3a388e9164b9e7612009ed9eded4343b2a8b67ee607dcf6ff7efd03e528865f133f57f49c70e8f4ed909c74385a75f3f10d9a805ecdd52166715a9c36f323bd40d3ea7114dd57c40f5b16b4edda1c56d9557597ca310d448b75fcf1d3e9dcce9d8b6f589ea637d30d5f1ff40776551167f380994d69c7cc4d53a879e105298c91b3248de65492c9ca0d90f56a6f52c98550857169329f1623d9a16978c877d597c1743022dcb1c19c23dafbaf102cf988582163b47cb1eca9b15d342c646e80be997cc7e484b46afdbed48110a831061b4439e51ef86a0d7fcc0c8fe2499732625d9c37b921d729c80bcebaabac1483e594f9b9aea03bb14c92d9b64e63df35a5668e2d75c75c89f87b59bb321ee323ce7c92df9d67833f769ea37cb7fefb7a3a5');
INSERT INTO public.teaching_totals VALUES ('revision', 7);
INSERT INTO public.teaching_totals VALUES ('accepted ham', 2);
INSERT INTO public.teaching_totals VALUES ('accepted spam', 3);
INSERT INTO public.teaching_totals VALUES ('pending spam', 0);
INSERT INTO public.teaching_totals VALUES ('corrections spam', 1);
INSERT INTO public.teaching_totals VALUES ('pending ham', 0);
INSERT INTO public.teaching_totals VALUES ('corrections ham', 1);
INSERT INTO public.teaching_totals VALUES ('waiting ham', 1);
INSERT INTO public.teaching_totals VALUES ('forgotten spam', 1);
INSERT INTO public.teaching_totals VALUES ('replaced ham', 1);
INSERT INTO public.teachings VALUES (1, 1799173911.9746888, 'e17e4177bd60ba0dd087fdf08bf79274', 'ham', 'admin', 'train', 'accepted', '', 'Second draft of the test plan', '<7f6eee21560dbe06@partner.example>', false, false, false, false, NULL, NULL);
INSERT INTO public.teachings VALUES (2, 1799173911.9746888, 'cf9a8e9f097cf45d7b7a091b6a5bd548', 'ham', 'admin', 'train', 'replaced', '', 'Re: the newsletter draft for support', '<ec0ef1facc873794@partner.example>', false, false, false, false, NULL, NULL);
INSERT INTO public.teachings VALUES (3, 1799173911.9746888, '4386135b2c35ffdf8f24d496e9dd1fd9', 'ham', 'admin', 'train', 'accepted', '', 'Grüße und Tagesordnung', '<mime@partner.example>', false, false, false, false, NULL, NULL);
INSERT INTO public.teachings VALUES (4, 1799173911.9875772, 'c66d9497b45f55b934f3c4434a55dbfd', 'spam', 'admin', 'train', 'accepted', '', 'You have WON a voucher!', '<b0e59f96d1f672d9@offers40.example>', false, false, false, false, NULL, NULL);
INSERT INTO public.teachings VALUES (5, 1799173911.9875772, '2768be5f0557ce3442a1186855e30fc6', 'spam', 'admin', 'train', 'accepted', '', 'Claim 750 EUR today only', '<8d874418e1715d07@offers4.example>', false, false, false, false, NULL, NULL);
INSERT INTO public.teachings VALUES (6, 1799173911.9875772, '2d154bcb5ec4aba0d4d82d955bd1f390', 'spam', 'admin', 'train', 'forgotten', '', '', '<7292283b2311f32e@offers70.example>', false, false, false, false, NULL, NULL);
INSERT INTO public.teachings VALUES (7, 1799173911.9958222, 'cf9a8e9f097cf45d7b7a091b6a5bd548', 'spam', 'sales@example.org', 'dovecot', 'accepted', '', 'Re: the newsletter draft for support', '<ec0ef1facc873794@partner.example>', true, false, true, false, NULL, NULL);
INSERT INTO public.teachings VALUES (8, 1799173912.0056944, 'c66d9497b45f55b934f3c4434a55dbfd', 'ham', 'jobs@example.org', 'digest', 'waiting', 'spam missed would rise', 'You have WON a voucher!', '<b0e59f96d1f672d9@offers40.example>', true, false, true, true, NULL, NULL);
INSERT INTO public.watch_marks VALUES ('a folder', 1767225600000000000);
SELECT pg_catalog.setval('public.held_messages_number_seq', 2, false);
SELECT pg_catalog.setval('public.journal_id_seq', 4, false);
SELECT pg_catalog.setval('public.teachings_id_seq', 9, false);
ALTER TABLE ONLY public.digests
    ADD CONSTRAINT digests_pkey PRIMARY KEY (address);
ALTER TABLE ONLY public.facts
    ADD CONSTRAINT facts_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.held_chunks
    ADD CONSTRAINT held_chunks_pkey PRIMARY KEY (held_id, "position");
ALTER TABLE ONLY public.held_messages
    ADD CONSTRAINT held_messages_id_key UNIQUE (id);
ALTER TABLE ONLY public.held_messages
    ADD CONSTRAINT held_messages_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.held_recipients
    ADD CONSTRAINT held_recipients_pkey PRIMARY KEY (held_id, address);
ALTER TABLE ONLY public.held_totals
    ADD CONSTRAINT held_totals_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.journal_hours
    ADD CONSTRAINT journal_hours_pkey PRIMARY KEY (start);
ALTER TABLE ONLY public.journal
    ADD CONSTRAINT journal_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.lesson_features
    ADD CONSTRAINT lesson_features_pkey PRIMARY KEY (identity);
ALTER TABLE ONLY public.lesson_messages
    ADD CONSTRAINT lesson_messages_pkey PRIMARY KEY (identity);
ALTER TABLE ONLY public.models
    ADD CONSTRAINT models_pkey PRIMARY KEY (recipe);
ALTER TABLE ONLY public.passes
    ADD CONSTRAINT passes_pkey PRIMARY KEY (secret);
ALTER TABLE ONLY public.teaching_totals
    ADD CONSTRAINT teaching_totals_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.teachings
    ADD CONSTRAINT teachings_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.watch_marks
    ADD CONSTRAINT watch_marks_pkey PRIMARY KEY (key);
CREATE INDEX corrections_by_time ON public.teachings USING btree (is_correction, "time");
CREATE INDEX held_by_address ON public.held_recipients USING btree (address);
CREATE INDEX held_by_seen ON public.held_recipients USING btree (seen_at, address);
CREATE INDEX held_by_time ON public.held_messages USING btree (held_at, id);
CREATE INDEX held_messages_gin ON public.held_messages USING gin (string_to_array(terms, ' '::text));
CREATE INDEX held_terms_by_doubt ON public.held_messages USING btree (((((round(((100)::double precision - ((10)::double precision * score))))::bigint * '17592186044416'::bigint) + number)));
CREATE INDEX ix_held_messages_sha256 ON public.held_messages USING btree (sha256);
CREATE INDEX ix_teachings_identity ON public.teachings USING btree (identity);
CREATE INDEX ix_teachings_message_id ON public.teachings USING btree (message_id);
CREATE INDEX ix_teachings_needs_receipt ON public.teachings USING btree (needs_receipt);
CREATE INDEX journal_gin ON public.journal USING gin (string_to_array(terms, ' '::text));
CREATE INDEX teachings_by_source ON public.teachings USING btree (source, id);
CREATE INDEX teachings_by_state ON public.teachings USING btree (state, id);
CREATE INDEX teachings_by_teacher ON public.teachings USING btree (teacher, id);
ALTER TABLE ONLY public.held_chunks
    ADD CONSTRAINT held_chunks_held_id_fkey FOREIGN KEY (held_id) REFERENCES public.held_messages(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.held_recipients
    ADD CONSTRAINT held_recipients_held_id_fkey FOREIGN KEY (held_id) REFERENCES public.held_messages(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.lesson_features
    ADD CONSTRAINT lesson_features_identity_fkey FOREIGN KEY (identity) REFERENCES public.lesson_messages(identity) ON DELETE CASCADE;
