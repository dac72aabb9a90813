#include "server/launch/secrets.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include "common/text.h"

namespace ballast {
namespace {

template <typename Type>
using Owned = std::unique_ptr<Type, void (*)(Type*)>;

// The nodes' clocks may differ, and a directory may be taken up again years later.
constexpr int kDaysBefore = 365;
constexpr int kDaysAfter = 100 * 365;

bool SelfSign(X509* certificate, EVP_PKEY* key) {
  const Owned<X509_EXTENSION> names(
      X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, "IP:127.0.0.1"),
      X509_EXTENSION_free);
  const Owned<X509_NAME> subject(X509_NAME_new(), X509_NAME_free);
  return names != nullptr && subject != nullptr &&
         X509_NAME_add_entry_by_txt(subject.get(), "CN", MBSTRING_ASC,
                                    reinterpret_cast<const unsigned char*>("ballast"), -1, -1,
                                    0) == 1 &&
         X509_set_version(certificate, X509_VERSION_3) == 1 &&
         ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
         X509_time_adj_ex(X509_getm_notBefore(certificate), -kDaysBefore, 0, nullptr) != nullptr &&
         X509_time_adj_ex(X509_getm_notAfter(certificate), kDaysAfter, 0, nullptr) != nullptr &&
         X509_set_subject_name(certificate, subject.get()) == 1 &&
         X509_set_issuer_name(certificate, subject.get()) == 1 &&
         X509_set_pubkey(certificate, key) == 1 &&
         X509_add_ext(certificate, names.get(), -1) == 1 &&
         X509_sign(certificate, key, EVP_sha256()) > 0;
}

std::string TextOf(BIO* memory) {
  std::string text(BIO_ctrl_pending(memory), '\0');
  BIO_read(memory, text.data(), static_cast<int>(text.size()));
  return text;
}

}  // namespace

absl::StatusOr<record::v1::RunSecrets> MakeRunSecrets() {
  const Owned<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const Owned<X509> certificate(X509_new(), X509_free);
  const Owned<BIO> key_pem(BIO_new(BIO_s_mem()), BIO_vfree);
  const Owned<BIO> certificate_pem(BIO_new(BIO_s_mem()), BIO_vfree);
  if (!key || !certificate || !key_pem || !certificate_pem ||
      !SelfSign(certificate.get(), key.get()) ||
      PEM_write_bio_X509(certificate_pem.get(), certificate.get()) != 1 ||
      PEM_write_bio_PrivateKey(key_pem.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) !=
          1) {
    return absl::InternalError("OpenSSL cannot make a certificate");
  }
  record::v1::RunSecrets secrets;
  secrets.set_token(RandomHex(48));
  secrets.set_signing_key(RandomHex(64));
  secrets.set_certificate(TextOf(certificate_pem.get()));
  secrets.set_private_key(TextOf(key_pem.get()));
  return secrets;
}

}  // namespace ballast
