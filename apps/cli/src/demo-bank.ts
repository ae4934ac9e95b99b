// The demo's bank. A transfer moves money between two accounts and notes it, so any part of one upsets the books.

export const ACCOUNTS = 10_000;

export const SCHEMA = `
  CREATE TABLE accounts (id int PRIMARY KEY, owner text NOT NULL, balance numeric(12, 2) NOT NULL);
  CREATE TABLE transfers (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    payer int NOT NULL REFERENCES accounts,
    payee int NOT NULL REFERENCES accounts,
    amount numeric(12, 2) NOT NULL,
    made_at timestamptz NOT NULL DEFAULT now()
  )`;

export const FILL = `INSERT INTO accounts SELECT id, 'customer ' || id, 1000 FROM generate_series(1, ${ACCOUNTS}) id`;

export const TRANSFER = `
  WITH made AS (
    INSERT INTO transfers (payer, payee, amount)
    SELECT payer, 1 + (payer + floor(random() * ${ACCOUNTS - 1})::int) % ${ACCOUNTS}, 0.01 + random() * 50
    FROM (SELECT 1 + floor(random() * ${ACCOUNTS})::int AS payer) chosen RETURNING *
  )
  UPDATE accounts SET balance = balance + CASE accounts.id WHEN payer THEN -amount ELSE amount END
  FROM made WHERE accounts.id IN (payer, payee)`;

/** Weighted by account, so that a lost or repeated whole transfer shows too. */
export const BALANCED = `
  SELECT sum(balance) = ${ACCOUNTS * 1000}
     AND sum((balance - 1000) * id) = (SELECT coalesce(sum(amount * (payee - payer)), 0) FROM transfers)
  FROM accounts`;

export const DIGEST = `
  SELECT format('%s transfers, checksum %s', count(*),
                md5(concat(string_agg(t::text, '' ORDER BY id), (SELECT string_agg(a::text, '' ORDER BY id) FROM accounts a))))
  FROM transfers t`;
